"""Programs that tests leave running in a guest."""

# Keeps a count, and a secret, in its memory alone. Each line written to ~/ask adds to the count.
COUNTER = """
mkfifo ask answer
(secret=$SRANDOM n=0; while read more < ask; do n=$((n + more)); echo $secret $n > answer; done) &
"""


async def count(machine, more=0):
    """The counter's secret and its count."""
    secret, number = (await machine.run(f"echo {more} > ask; read a < answer; echo $a")).split()
    return secret, int(number)
