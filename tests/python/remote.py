"""A real second process that runs whatever Python it is sent."""

import os
import pickle
import signal
import subprocess
import sys

PATIENCE = 60  # seconds; only ever reached by a test that is failing


class Child:
    """Controls `process`, once there is one, and kills it at the end of a `with` block."""

    process = None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class Process(Child):
    def __init__(self, set_up, wrapper=(), **variables):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
        )
        self.execute(set_up)

    def _ask(self, mode, code, values):
        self.begin(code, mode, **values)
        return self.finish()

    def begin(self, code, mode="eval", /, **values):
        pickle.dump((mode, code, values), self.process.stdin)
        self.process.stdin.flush()

    def finish(self):
        failed, result = pickle.load(self.process.stdout)
        if failed:
            raise result
        return result

    def evaluate(self, expression, **values):
        return self._ask("eval", expression, values)

    def execute(self, statements, **values):
        self._ask("exec", statements, values)

    def __exit__(self, *exception):
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()


def _serve():
    scope = {"PATIENCE": PATIENCE}
    while sys.stdin.buffer.peek(1):
        mode, code, values = pickle.load(sys.stdin.buffer)
        scope.update(values)
        try:
            reply = False, eval(compile(code, "<remote>", mode), scope)
        except Exception as error:
            reply = True, error
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
