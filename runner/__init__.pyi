from .errors import UserError as UserError
from .metrics import Mean as Mean
