"""Load data once, try a destructive step in a fork, and stop a runaway cell without losing it."""

from sandbox_core import Firecell

SALES = "region,amount\nnorth,120\nsouth,80\nnorth,45\nsouth,900\n"
LOAD = """
import csv, statistics
rows = list(csv.DictReader(open("sales.csv")))
def mean():
    return statistics.mean(int(row["amount"]) for row in rows)
mean()
"""
DROP_OUTLIERS = """
rows = [row for row in rows if int(row["amount"]) < 500]
round(mean())
"""


def main() -> None:
    with Firecell().create() as machine:
        machine.write("sales.csv", SALES)
        print("Mean:", machine.run_code(LOAD).result)
        with machine.fork() as copy:
            print("Without outliers, in a fork:", copy.run_code(DROP_OUTLIERS).result)
        print("A runaway cell:", machine.run_code("while True: pass", timeout_s=1).status)
        print("Rows in the original:", machine.run_code("len(rows)").result)


if __name__ == "__main__":
    main()
