"""Each release in releases.txt, installed beside the checkout, and the promises made to its users.

Both sides are black boxes: commands, sockets and `import ckptserver`. The same scenario runs
against both, and notes what it sees as facts, one line of text each. Every fact of the release must
hold for the checkout too. To cover a new release, add its commit to releases.txt.
"""
