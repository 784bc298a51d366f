"""KSD-Bayes on the protein data of Sachs et al., with and without the weighting.

Usage: python examples/studies/protein_network.py DATA_DIRECTORY

It runs the tutorial on sachs.csv. The tutorial gives the sources.
"""

import argparse
import os
import runpy
import warnings
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    os.environ.update(GVI_DATA=str(parser.parse_args().directory), GVI_SMALL="", MPLBACKEND="Agg")
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    runpy.run_path(str(Path(__file__).parents[1] / "tutorials" / "09_intractable_likelihoods.py"))
