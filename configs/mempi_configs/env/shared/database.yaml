defaults:
  - hosting@_here_
  - _self_

workers: 2 # each starts a server of its own
screen: true # leave out tasks that their own solution fails, or that doing nothing passes
data_dir: ??? # a folder of task files, or one file
statement_seconds: 20
server:
  _target_: mempi_envs.terminal.mariadb.Server
  url: null # mysql://user@host:port, for an account that may create databases and users
  password_env: MYSQL_PWD # the variable that holds its password
  program: null # of a private server, such as the path of MySQL's mysqld; null takes MariaDB if it is installed
