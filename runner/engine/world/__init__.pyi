from .collectives import gather as gather
from .launch import launch as launch
from .placement import Placement as Placement
from .world import World as World
