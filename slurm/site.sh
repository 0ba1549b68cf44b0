# shellcheck shell=bash disable=SC2034
# This cluster's settings, read by every script. Edit them here, or set those that differ in a file of your own, and
# export its path as LMSUITE_SITE. Relative paths start at the folder that you submit from. Both files are read again
# whenever a job restarts. A job that a script submits from inside another does not inherit that job's resources.

# Commands here run first in every job, for example:
# module load gcc openmpi cuda

BIN=               # the programs' folder; by default this install's bin/, this checkout's build/bin/, or PATH
DATA=data          # holds the raw text, the tokenizer, the token files and the datasets; all nodes must see it
RUNS=runs          # holds a folder for each run; all nodes must see it
TOKENIZER=         # lm-tokenize's --tokenizer; by default T5's, which download.sh puts in DATA/t5-base
DATASET=           # C4 by default, or OWNER/NAME/PATTERN, such as 'HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet'
TEXT_FIELD=text    # the column or key that holds a document
TRAIN_FILES=32     # how many training files download.sh gets, at most; 32 of C4's 1,024 serve the 60m and 130m recipes
VALIDATION_FILES=2 # and how many of C4's 8 validation files; shard.sh holds out a thousandth of any other DATASET

RECIPE=full_rank_60m                                             # trained unless the arguments name another model
TRAIN_OPTIONS=(--checkpoint_interval 1800 --keep_checkpoints 2) # for lm-train, in front of the arguments
STARTS_WITHOUT_PROGRESS=5                                        # then pretrain.sh gives up
SRUN_OPTIONS=(--mpi=pmi2)                                        # MPICH's; Open MPI needs pmix, a Cray cray_shasta

# For the jobs that the scripts submit. When you call sbatch yourself, give these on its command line.
NODES=1
RANKS_PER_NODE=1 # each gets a GPU and four cores, unless GPU_JOB asks for those in its own way
GPU_JOB=()       # sbatch's options for training and evaluation, such as (--account=abc --partition=gpu --time=12:00:00)
CPU_JOB=()       # and for tokenizing, sharding and converting

# Unless these two ask otherwise, training gets 4 hours and evaluation 1. Tokenizing gets 8 cores, 4 GiB and 2 hours,
# sharding 2 cores, 4 GiB and 4 hours, and converting 1 core, 8 GiB and 1 hour.
