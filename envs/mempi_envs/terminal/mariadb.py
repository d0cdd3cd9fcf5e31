"""A MariaDB or MySQL server for database tasks: a private one, or one that the user points at."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mempi.errors import MempiError, first_line, require, require_extra
from mempi.utils.supervisor import SupervisedProcess

START_SECONDS = 60
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin", "/usr/libexec"])
SETTINGS = (
    *("--innodb-buffer-pool-size=16M", "--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"),
    *("--aria-pagecache-buffer-size=8M", "--key-buffer-size=1M", "--character-set-server=utf8mb4"),
)
MYSQL_SETTINGS = (
    *("--innodb-buffer-pool-size=32M", "--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=OFF"),
    *("--skip-log-bin", "--performance-schema=OFF", "--secure-file-priv=NULL"),
    "--loose-mysqlx=OFF",  # this second protocol would listen on a socket in /tmp
)


class Server:
    """Connections to a database server. Without a `url`, a private server starts at the first one.

    `url` is mysql://user@host:port, for an account that may create databases and users. Its password is in the variable
    that `password_env` names. `program` is the private server's, by name or path: MariaDB's or MySQL's. If it is None,
    MariaDB is taken where it is installed.
    """

    def __init__(self, url: str | None = None, password_env: str = "MYSQL_PWD", program: str | None = None) -> None:
        require_extra("terminal", "pymysql")
        require(not (url and program), "give env.server.url or env.server.program, not both")
        self._program = program
        self._url = url
        self._password_env = password_env
        self._private: SupervisedProcess | None = None
        self._address: dict[str, Any] = {}
        if url:
            try:
                parts = urlsplit(url)
                self._address = {"host": parts.hostname, "port": parts.port or 3306}
            except ValueError as error:
                raise MempiError(f"env.server.url is not an address: {error}") from error
            require(not parts.password, f"leave the password out of env.server.url, and put it in ${password_env}")
            require(
                parts.scheme in ("mysql", "mariadb") and parts.hostname, "env.server.url must be mysql://user@host:port"
            )
            self._user = unquote(parts.username or "root")

    def another(self) -> "Server":
        """The same server if it is the user's, and otherwise a new private one."""
        return Server(self._url, self._password_env, self._program)

    def connect(self, **account: Any) -> Any:
        """A new PyMySQL connection: as the administrator, unless `account` names a user."""
        import pymysql

        if not (self._url or self._private):
            self._start()
        password = os.environ.get(self._password_env, "") if self._url else ""
        admin = {"user": self._user if self._url else "root", "password": password, "read_timeout": START_SECONDS}
        return pymysql.connect(**self._address, **admin | account, autocommit=True, charset="utf8mb4")

    def close(self) -> None:
        """Stops a private server and deletes its data. The user's own server is left running."""
        if self._private:
            self._private.stop()
            self._private = None

    def _start(self) -> None:
        import pymysql

        command = _start_command(self._program)
        with tempfile.TemporaryFile() as said:
            self._private = private = SupervisedProcess(command, stdin=subprocess.DEVNULL, stdout=said, stderr=said)
            # To offer TLS, PyMySQL would load the system's certificates for every connection.
            self._address = {"unix_socket": str(Path(private.folder, "socket")), "ssl_disabled": True}
            deadline = time.monotonic() + START_SECONDS
            while private.process.poll() is None and time.monotonic() < deadline:
                with suppress(pymysql.OperationalError):
                    return self.connect().close()
                time.sleep(0.1)
            self.close()
            said.seek(0)
            errors = [line for line in said.read().decode(errors="replace").splitlines() if "error" in line.lower()]
        raise RuntimeError(f"it did not start: {next(iter(errors), 'it gave no reason')}")

    def check(self) -> None:
        """Raises a MempiError unless the administrator can connect. A private server is stopped again."""
        import pymysql

        try:
            self.connect().close()
        except (pymysql.Error, RuntimeError) as error:
            raise MempiError(f"cannot use the database server: {first_line(error)}") from error
        finally:
            self.close()


def _start_command(program: str | None) -> list[str]:
    """Makes a server's data in $TMPDIR and starts it. That folder is open to this user alone, and there is no port."""
    if program:
        server = shutil.which(Path(program).expanduser(), path=SEARCH_PATH)
        require(server, f"env.server.program={program} is not a program; give the path of mysqld or mariadbd")
    else:
        server = shutil.which("mariadbd", path=SEARCH_PATH) or shutil.which("mysqld", path=SEARCH_PATH)
    if not server:
        raise MempiError("database tasks need MariaDB or MySQL: install mariadb-server, or give env.server.url")
    server = str(Path(server).absolute())
    account = ["--user=root"] if os.geteuid() == 0 else []
    # MariaDB also answers to the name mysqld.
    if b"MariaDB" in subprocess.run([server, "--no-defaults", "--version"], capture_output=True, check=False).stdout:
        installer = shutil.which("mariadb-install-db", path=f"{Path(server).parent}{os.pathsep}{SEARCH_PATH}")
        require(installer, "MariaDB's mariadb-install-db is missing: install mariadb-server")
        installing = "--skip-test-db --auth-root-authentication-method=normal"
        settings: tuple[str, ...] = SETTINGS
    else:
        installer = server
        installing = "--initialize-insecure"
        settings = MYSQL_SETTINGS
    script = f"""installer=$1 server=$2; shift 2; cd "$TMPDIR" &&
        "$installer" --no-defaults --datadir="$PWD/data" {installing} "$@" &&
        exec "$server" --no-defaults --datadir="$PWD/data" --socket="$PWD/socket" --skip-networking "$@" """
    return ["sh", "-c", script, "sh", str(installer), server, *settings, *account]
