"""Facts about expressions that the rewrites, autodiff and the scheduler all need."""
