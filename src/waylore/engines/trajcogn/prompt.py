"""The words of the trajectory prompt."""

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

HEADS = tuple(
    f"The trajectory happened on {day} at {hour} o'clock, passes through"
    for day in _WEEKDAYS
    for hour in range(24)
)
"""By hour of the week."""

TRAVEL_TIME_SUFFIX = " the total travel time is"

PATTERN_WORDS = tuple(
    f" {word}"
    for word in (
        *("accelerate", "agile", "brake", "cautious", "constant", "cruise", "decelerate", "detour"),
        *("dynamic", "erratic", "fast", "glide", "leisurely", "overtake", "rapid", "reckless"),
        *("rough", "rushed", "slide", "slow", "sluggish", "smooth", "stationary", "steady"),
        *("stop", "straight", "swerve", "turn", "u-turn", "zigzag"),
    )
)
"""The descriptive anchors onto which movement is projected."""
