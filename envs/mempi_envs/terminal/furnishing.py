"""What turns bubblewrap's empty root into a fresh Debian or Ubuntu system: folders, accounts and settings."""

import shlex

from mempi_envs.terminal.sandbox import ENVIRONMENT

FOLDERS = (
    "/etc/{apt/{apt.conf.d,preferences.d,sources.list.d},default,pam.d,profile.d,skel} /home /media /mnt /opt /root",
    "/run /srv /tmp /usr/local/{bin,etc,lib,sbin,share}",
    "/var/{backups,cache/apt/archives/partial,lib/{apt/lists/partial,dpkg},log/apt,mail,opt,spool,tmp}",
)
# Debian gives these the same numbers everywhere. Each has a group of its own name and number.
SERVICE_HOMES = {
    ("daemon", 1): "/usr/sbin",
    ("bin", 2): "/bin",
    ("sys", 3): "/dev",
    ("lp", 7): "/var/spool/lpd",
    ("mail", 8): "/var/mail",
    ("news", 9): "/var/spool/news",
    ("uucp", 10): "/var/spool/uucp",
    ("proxy", 13): "/bin",
    ("www-data", 33): "/var/www",
    ("backup", 34): "/var/backups",
}
USERS = (
    "root:x:0:0:root:/root:/bin/bash",
    *(f"{name}:x:{number}:{number}:{name}:{home}:/usr/sbin/nologin" for (name, number), home in SERVICE_HOMES.items()),
    "_apt:x:42:65534::/nonexistent:/usr/sbin/nologin",
    "nobody:x:65534:65534:nobody:/:/usr/sbin/nologin",
)
GROUPS = {
    "root": 0,
    **dict(SERVICE_HOMES.keys()),
    **{"adm": 4, "tty": 5, "disk": 6, "dialout": 20, "cdrom": 24, "sudo": 27, "audio": 29, "operator": 37},
    **{"shadow": 42, "video": 44, "plugdev": 46, "staff": 50, "games": 60, "users": 100, "nogroup": 65534},
}
# `su -` clears the variables, and without these its commands would no longer be under fakeroot.
FAKEROOT_VARIABLES = ("LD_PRELOAD", "LD_LIBRARY_PATH", "FAKED_MODE", "FAKEROOTKEY", "FAKEROOTDONTTRYCHOWN")
FILES = {
    "/etc/passwd": USERS,
    "/etc/shadow": [f"{user.partition(':')[0]}:*:19000::::::" for user in USERS],
    "/etc/group": [f"{name}:x:{number}:" for name, number in GROUPS.items()],
    "/etc/gshadow": [f"{name}:*::" for name in GROUPS],
    "/etc/login.defs": [
        *("USERGROUPS_ENAB yes", "UID_MIN 1000", "GID_MIN 1000", "ENCRYPT_METHOD SHA512"),
        *("PASS_MIN_DAYS 0", "PASS_MAX_DAYS 99999", "PASS_WARN_AGE 7", f"ENV_SUPATH PATH={ENVIRONMENT['PATH']}"),
    ],
    # PAM falls back on this for every program: chsh, chfn, chpasswd, passwd and su.
    "/etc/pam.d/other": [
        *("auth sufficient pam_rootok.so", "auth required pam_unix.so", "account required pam_permit.so"),
        *("password required pam_unix.so sha512", "session required pam_permit.so"),
    ],
    "/etc/shells": [
        "# valid login shells",
        *(f"{folder}/{shell}" for shell in ("sh", "bash", "rbash", "dash") for folder in ("/bin", "/usr/bin")),
    ],
    "/etc/adduser.conf": ["# the defaults apply"],
    "/etc/deluser.conf": ["# the defaults apply"],
    "/etc/profile": [
        'export FAKEROOTUID=$(id -u "$USER") FAKEROOTGID=$(id -g "$USER")',
        "export FAKEROOTEUID=$FAKEROOTUID FAKEROOTEGID=$FAKEROOTGID",
    ],
    "/etc/hostname": ["sandbox"],
    "/etc/hosts": ["127.0.0.1 localhost sandbox"],
    "/etc/skel/.bashrc": ["# read by interactive shells"],
    "/etc/skel/.profile": ["# read by login shells"],
    "/etc/skel/.bash_logout": ["# read when a login shell ends"],
    "/usr/local/bin/sudo": ["#!/bin/sh", 'exec env "$@"'],
}

FURNISH = "\n".join(
    [
        f"mkdir -p {' '.join(FOLDERS)}",
        "chmod 1777 /tmp /var/tmp",
        *(f"printf '%s\\n' {shlex.join(lines)} >{path}" for path, lines in FILES.items()),
        *(f'echo "export {name}=${name}" >>/etc/profile' for name in FAKEROOT_VARIABLES),
        "chmod +x /usr/local/bin/sudo",
        ": >/root/.bashrc",
    ]
)
