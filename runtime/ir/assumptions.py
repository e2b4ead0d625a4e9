"""What kernels have an estimate assume of their data."""

EVEN_GROUPS = "the groups of a ragged product are taken to be of equal size"
EVEN_CHOICES = "the positions that a top-k picks are taken to be spread evenly, and alike on all chips"
EVEN_ROWS = "a scatter's updates are taken to be spread evenly over its rows"
MASKED_TILES = "masked tiles are left out: no row is masked entirely, and no value is huge or NaN"
ONE_PASS = "the softmax takes one pass: no row is all minus infinity, and no value is huge or NaN"
SEMAPHORES_IN_TURN = "copies are taken to use their semaphores in turn, so that the latest is not waited for"

# Those that have no cure hold for all ordinary data, and so are no guesses.
CURES = {
    EVEN_GROUPS: "give the groups' sizes to xpujax.assume",
    EVEN_CHOICES: "give the sizes that follow from them to xpujax.assume",
    MASKED_TILES: "",
    ONE_PASS: "",
    SEMAPHORES_IN_TURN: "",
}
