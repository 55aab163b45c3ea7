"""Words of four letters or more that make poor keywords, because nearly any story has them."""

_FUNCTION_WORDS = """
about above across after again against almost along already also although always among another anybody anymore anyone
anything anyway anywhere aren around away back because been before behind being below beside besides between beyond both
cannot could couldn didn does doesn doing done down during each either else enough even ever every everybody everyone
everything everywhere from hadn hasn have haven having here hers herself himself however inside instead into itself just
least less many maybe might mine more most much must mustn myself near neither never next nobody none nothing often only
onto other others ours ourselves outside over perhaps quite rather really same shall should shouldn since some somebody
someone something sometimes somewhere still such than that their theirs them themselves then there these they this those
though through together toward towards under unless until upon very wasn well were weren what whatever when whenever
where whether which while whom whose will with within without would wouldn your yours yourself
"""
_STORY_FILLER = """
asked asks became called came come comes days decided felt finally found gave goes going good happily happy knew know
learned like liked likes little lived look looked looking looks loved made make moral named okay once replied said says
smiled soon started story suddenly take thank thanked thing things thought time told took tried want wanted wants went
"""

STOP_WORDS = frozenset((_FUNCTION_WORDS + _STORY_FILLER).split())
