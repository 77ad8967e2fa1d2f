from hypothesis import HealthCheck, settings

# Seeded, so that a run can be repeated; no deadline, since the machine may be busy.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
