def log(value):
    print(value)


def prefill(rows):
    total = 0
    for row in rows:
        total += row

    total *= 3
    log(total)
    return total


LIMIT = 16
NAME = "demo"
DEBUG = False
