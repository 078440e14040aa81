"""The numbers that decide which optimum a fit returns.

None depends on the units of the data. Those in nats are multiplied by `Objective.weight_scale`.
`benchmarks/random_mixtures.py` measures the effect of a change.
"""

# When two runs are the same, and which are worth finishing

SAME_OPTIMUM = 1e-2
"""In nats. No comparison of models notices less, and a short run ends well within it."""
CONTENDER = 0.5
"""A run is finished if it may end within this many nats of the best, since EM can stall that far
below an optimum."""
HOPE = 15
"""A run may still gain this many times what its last five iterations gained."""
CORESET_NOISE = 1.5
"""Times the root of the parameter count: by how many nats a coreset may misjudge two optima."""
MOST_FINALISTS = 4
"""The optima that are climbed on every row, or certified after the best one has moved."""

# When the search stops

FIRST_ROUND = 10
"""One start from each recipe. A model without labels has at most six."""
FRUITLESS_STARTS = 20
"""Times the root of the number of components, and the chance that a better optimum is unseen: the
starts that must fail to beat the best. In random mixtures, gains seldom come further apart."""
CLOSE = 10.0
"""In nats. Optima so close to the best mean that a component has little to do, and many places to
do it in. In random mixtures, only searches that had met such optima gained late."""
STARTS_PER_MOVE, MOST_MOVES_BY_WIDTH = 0.32, 12
"""Then each move needs this many fruitless starts, times the chance that a better optimum is unseen
among the close ones, the logarithm of the number of rows, and a component's parameters, counted as
two to four. There is a move for each pair of components, or else for each parameter of one, up to
the second number."""
MANY_OPTIMA = 30
"""Where more close optima than this were seen only once, those starts grow in proportion. Several
components are then spare, and their places combine."""
RIVALS_AFTER = 30
"""After so many starts, moves also use the close optima. Most searches have ended by then."""
UNSEEN_PER_PROBABILITY = 0.125
"""Added to the count of optima that were seen once. Each probability may end on a bound or off it,
so latent classes have close optima even where the first starts agree."""
MOST_STARTS = 3000
"""Bounds the time on a model whose best keeps improving."""
BUDGET = 3e9
"""In starts times components (at least ten) times parameters times rows. A model so wide has optima
without end, which differ as little as by chance. Past this, a round must gain more than that."""

# Which end points are proper

EMPTY = 1e-2
"""A component with less than this fraction of one row has none."""
DUPLICATE = 0.02
"""Two components are one if their log-densities differ by less, as a root mean square."""
NARROW = 0.1
"""A component this much narrower than the others must gain more than chance would give it. Wider
ones are left alone, since published fits of real data have them, on few rows."""
MANY_PLACES, NARROW_PLANE = 100, 0.3
"""So must a regression that could lie in so many places, unless it is wider than the second number.
Under `NARROW` alone, most surplus ones with two or three covariates end just wider than that."""
CHANCE = 5.0
"""Chance can try a narrow component in as many places as would fit side by side, and its best try
gains the logarithm of that number, a nat for each parameter, and up to this many nats more.

In simulated normal data of 100 to 2,000 rows, with 1 to 5 columns or up to two covariates, at most
1% of the best tries gain more. So do 95% of real clusters of 20 rows among 300, at a fiftieth of
their spread.
"""
JITTER = 8 * 2.0**-52
"""A density that changes when the parameters move by this share has run into rounding."""
SHARP = 10.0
"""A log-density below this, with the largest observed value as its unit, is far from rounding."""
NOISY = 0.1
"""In nats. An objective that the last digits of a shape move by more is rounding error."""
SUNK, VANISHING, VANISHED = 7.0, 14.0, 36.0
"""A scale that shrank by these logarithms is a thousandth of what it was, a millionth, or lost in
rounding. The further it has shrunk, the less other evidence of a collapse is needed."""

# Where a dense cluster gets a start

DENSER = 2.0
"""It is at least this much denser than the fit expects. Splitting finds what is less so."""
SPARE = 30.0
"""A component whose loss costs fewer nats might do better on a mere bump in the data. The loss is
taken after one M-step, which may overstate it twofold."""
VISIBLE = 100.0
"""Large data are scanned on a sample in which a cluster that is worth a component gains this many
nats, which is several times what chance gives."""

# What "Converged" certifies

CERTIFIED = 1e-5
"""In nats: the most that Newton's step may promise, unless `tol` is coarser."""
ASCENT = 1e-4
"""In nats: what a probe must gain to be followed, and so what rounding and quadrature may add."""
DOUBTFUL = 1e-3
"""In nats: a promise that no line search can keep fails the run only if it is larger."""
