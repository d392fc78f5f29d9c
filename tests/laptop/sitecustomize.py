"""Hide Unix-only and Linux-only APIs from griplab, in every process that has this directory on PYTHONPATH.

Third-party libraries are unaffected, because they select their calls by `sys.platform`.
"""

import builtins
import importlib
import subprocess
import types

HIDDEN_MODULES = {"fcntl", "termios", "tty", "pty", "pwd", "grp", "resource", "posix", "syslog"}
HIDDEN_ATTRIBUTES = {
    "os": "sched_getaffinity sched_setaffinity fork killpg getpgid setsid setpgid getuid geteuid getgid uname statvfs "
    "fchmod chown fdatasync posix_fallocate openpty ttyname mkfifo nice pread pwrite sysconf getloadavg sync "
    "register_at_fork O_NONBLOCK O_DIRECTORY O_NOFOLLOW O_NOCTTY O_CLOEXEC WNOHANG",
    "signal": "SIGHUP SIGKILL SIGQUIT SIGSTOP SIGCONT SIGTSTP SIGPIPE SIGALRM SIGCHLD SIGUSR1 SIGUSR2 alarm pause "
    "setitimer pthread_kill pthread_sigmask",
    "select": "poll epoll",
    "socket": "AF_UNIX SO_PEERCRED",
    "subprocess": "",
    "importlib": "",
}
original_import = builtins.__import__


class RestrictedModule(types.ModuleType):
    def __init__(self, module):
        super().__init__(module.__name__)
        self._module = module

    def __getattr__(self, name):
        if name in HIDDEN_ATTRIBUTES[self.__name__].split():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return {"Popen": Popen, "import_module": import_module}.get(name) or getattr(self._module, name)


class Popen(subprocess.Popen):
    def __init__(self, *args, **options):
        assert not options.keys() & {"pass_fds", "preexec_fn", "process_group"}, "not supported on Windows"
        super().__init__(*args, **options)


def reject_hidden_module(name):
    if name in HIDDEN_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def import_module(name, package=None):
    reject_hidden_module(name)
    return importlib.import_module(name, package)


def import_restricted(name, globals=None, locals=None, fromlist=(), level=0):
    is_griplab_import = level == 0 and ((globals or {}).get("__package__") or "").startswith("griplab")
    if is_griplab_import:
        reject_hidden_module(name)
    module = original_import(name, globals, locals, fromlist, level)
    return RestrictedModule(module) if is_griplab_import and name in HIDDEN_ATTRIBUTES else module


builtins.__import__ = import_restricted
