"""Programs that tests leave running in a guest."""

# Keeps a count, and a secret, in its memory alone. Each line written to ~/ask adds to the count.
COUNTER = """
mkfifo ask answer
(secret=$SRANDOM n=0; while read more < ask; do n=$((n + more)); echo $secret $n > answer; done) &
"""


def count_by_rest(client, machine, more=0):
    secret, number = client.run(machine, _ask(more)).split()
    return secret, int(number)


def _ask(more):
    return f"echo {more} > ask; read a < answer; echo $a"


async def count(machine, more=0):
    """The counter's secret and its count."""
    secret, number = (await machine.run(_ask(more))).split()
    return secret, int(number)
