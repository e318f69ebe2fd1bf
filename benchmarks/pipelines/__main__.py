from tests.processes import run_over

from .. import network, pipelines
from .. import run as output
from .ranks import SECTIONS, measure

parser = output.command("benchmarks.pipelines", pipelines.__doc__)
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
args = parser.parse_args()
network.enter("benchmarks.pipelines")
run_over("mpi", measure, args.only, max(2, args.rounds), args.out.resolve(), timeout=7200)
print((args.out / "pipelines.md").read_text())
