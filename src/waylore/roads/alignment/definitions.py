"""What OpenStreetMap's highway values and the FHWA's classes mean, paraphrased in plain words.

Neither list names a class of the other, but they share phrases, on which a small model leans.
"""

HIGHWAY_MEANINGS = {
    "motorway": "The highest class of road in a country: a divided highway for fast, long-distance "
    "motor traffic, entered only by ramps.",
    "trunk": "A fast road, the most important in a country after its motorways, which need not be "
    "divided or free of crossings.",
    "primary": "A major road that links large towns, or carries heavy traffic across a city.",
    "secondary": "A road of middling importance that links towns, or the districts of a city, and "
    "is not part of a major route.",
    "tertiary": "A road with light to moderate traffic that links villages or neighbourhoods, and "
    "leads from small streets to bigger roads.",
    "unclassified": "The least important kind of public road, with little traffic, not lined with "
    "houses.",
    "residential": "A street that gives access to the houses along it and is not meant for through "
    "traffic.",
    "living_street": "A street among houses where cars go at walking pace and people on foot have "
    "priority.",
    "service": "An alley, driveway or other small access road to a building or car park.",
    "busway": "A roadway reserved for buses.",
    "track": "A rough road that gives access to fields or forest.",
    "pedestrian": "A street for people on foot, where vehicles enter only to deliver.",
    "cycleway": "A path for bicycles.",
    "path": "A trail for people on foot or bicycle, closed to cars.",
    "footway": "A path or pavement for people on foot.",
    "bridleway": "A path for horse riders.",
    "steps": "A flight of steps on a footpath.",
    "corridor": "A hallway inside a building.",
    "platform": "A place where passengers wait for a bus or tram.",
    "elevator": "A lift between the levels of a footpath.",
}
"""`road` is not here: it says that the mapper did not know the class."""

FHWA_MEANINGS = {
    "Interstate": "The highest class of road: a divided highway of the national network, built for "
    "long-distance travel, with access only by ramps.",
    "Other Freeway or Expressway": "A fast divided road outside the top national network, with "
    "ramps or very few crossings, that does not serve the land beside it.",
    "Principal Arterial": "A major road that carries heavy traffic between the main centres of a "
    "city or region, with ordinary crossings and driveways.",
    "Minor Arterial": "A road for trips of moderate length that serves smaller areas and connects "
    "them to the major roads.",
    "Major Collector": "A longer, busier road that gathers traffic from small streets and feeds it "
    "to bigger roads.",
    "Minor Collector": "A short, slower road with little traffic that gathers trips from small "
    "streets and feeds them to bigger roads.",
    "Local": "The lowest class of road: it gives direct access to the land beside it and is not "
    "meant for through traffic.",
}

COLLECTOR = (
    "Collector",
    "A road that gathers traffic from small streets and feeds it to bigger roads.",
)
"""Stands for both kinds in a layer that does not tell them apart."""

FHWA_SPELLINGS = {
    "Interstate": ("1", "Principal Arterial - Interstate"),
    "Other Freeway or Expressway": (
        "2",
        "Other Freeways and Expressways",
        "Other Freeways & Expressways",
        "Principal Arterial - Other Freeways and Expressways",
    ),
    "Principal Arterial": ("3", "Other Principal Arterial", "Principal Arterial - Other"),
    "Minor Arterial": ("4",),
    "Major Collector": ("5",),
    "Minor Collector": ("6",),
    "Local": ("7",),
}
"""The FHWA's own codes and longer names for its classes, which agencies' layers often hold."""
