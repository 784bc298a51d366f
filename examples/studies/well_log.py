"""The changepoint detectors on the real well log, scored against five people's marks.

Usage: python examples/studies/well_log.py DATA_DIRECTORY

It runs the tutorial on well_log.txt and well_log_annotations.json. The tutorial gives the sources.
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
    runpy.run_path(str(Path(__file__).parents[1] / "tutorials" / "08_changepoints.py"))
