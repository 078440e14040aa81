"""The sizes at which work is cut into parts, compiled or sent elsewhere. None changes a result."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Tests lower these, so that small data take the paths of large ones."""

    least_plain_chain_steps: int = 2**19
    """Below this, whole index arrays take a few megabytes each."""
    least_lowered_rows: int = 2**17
    """A long term is lowered in parts of at least this many rows."""
    row_batch_entries: int = 2**18
    """The numbers in each array while a term's own graph runs."""
    most_tape_steps: int = 2**15
    """A longer tape leaves the cache, and NumPy's calls no longer count beside its arithmetic."""
    piece_steps: int = 2**15
    """The most steps in a piece, if it may be cut and threads share the pieces."""
    least_cut_steps: int = 2000
    """A shorter sequence is never cut into pieces."""
    least_piece_burn_in: int = 250
    """The steps on which the state entering a piece is guessed."""
    least_threaded_windows: int = 200_000
    """Waking a thread takes as long as going over this many windows."""
    seconds_per_process: float = 6.0
    """The work that repays starting a process, which has to import PyMC."""
    block_entries: int = 2**20
    """The log-probabilities in the tables of one block of units."""
    most_blocks: int = 16
    """Making a block may take a look at every row. So one that is still too large splits again."""
    most_kept_weights: int = 2**24
    """Past this many entries, the nodes' weights are worked out again whenever Q needs them."""
    least_compiled_chain: int = 4000
    """With fewer products in a pass, a whole search in NumPy is quicker than compiling."""
    chunk_entries: int = 2**21
    """The numbers in a chunk of a long chain: for each step, about two more than its states."""
    chunk_burn_in: int = 1024
    """The steps on each side of a boundary between chunks, from which its guesses are made."""
    boundaries_at_once: int = 32
    """How many of those boundaries share a pass."""
    quadrature_block_work: int = 50_000
    """The log-probabilities for one node of a block under quadrature."""
    coreset_span: int = 2**16
    """A coreset is chosen from this many units at a time, or fewer if they are large."""
    report_entries: int = 2**21
    """The log-probabilities in the tables of the units that are reported at once."""
    most_batched_work: int = 20_000
    """With more log-probabilities in a pass, a data set has enough to do without others."""
    batch_entries: int = 2**20
    """The numbers in the tables, columns and solver of the data sets that are searched together."""
    most_batched_sets: int = 256
    """Each of those holds the stack of its search, and the paths of its starts."""
    least_compiled_batch: int = 5_000_000
    """NumPy takes about as long over this many entries as LLVM does to compile a pass."""
    data_block_cells: int = 2**23
    """Under `data=`, a block's rows times what each costs: its numbers and its states."""
    most_blocks_as_one: int = 8
    """Data that cannot be cut are read whole, up to the size of this many blocks."""
    data_sample_cells: int = 2**19
    """The same cost for the sample on which the search runs."""
    shard_kept_bytes: int = 2**27
    """The weights by row that a shard keeps for the M-step. Beyond this, it computes them again."""
    least_spilled_bytes: int = 2**15
    """A smaller array never goes to disk."""
    least_distributed_work: int = 2**22
    """A search makes thousands of passes, so each must be this large to repay the workers."""
    work_per_checkpoint: int = 20
    """The search runs this many times as long as a write took before the next."""
    jax_cpu_entries: int = 2**17
    """The entries in the tables of a block under JAX on a CPU: enough to fill a cache."""


LIMITS = Limits()
