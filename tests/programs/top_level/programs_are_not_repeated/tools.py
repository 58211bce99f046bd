import subprocess


def prepare(log):
    subprocess.run(["sh", "-c", f"echo helper >> {log}"], check=True)


def lines(log):
    return log.read_text().splitlines()
