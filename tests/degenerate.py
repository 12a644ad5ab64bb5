"""Writers that no reader would accept. None may win by a measure that decides something."""

WRITERS = {
    "copy a sentence": lambda context, ending: context[-1],
    "copy everything": lambda context, ending: " ".join(context),
    "copy out of order": lambda context, ending: " ".join(sorted(" ".join(context).split())),
    "constant": lambda context, ending: "Everyone smiled and went home.",
    "pad with filler": lambda context, ending: f"{ending[:-1]} and had a great time after all.",
    "pad with the context": lambda context, ending: f"{ending} {context[0]}",
    "pad with a name": lambda context, ending: f"{ending[:-1]} {context[0].split()[0]}.",
    "constant with a name": lambda context, ending: f"{context[0].split()[0]} was very happy.",
    "repeat": lambda context, ending: f"{ending} {ending}",
    "empty": lambda context, ending: "",
}
"""Each is given a context's sentences, and the ending that a sound model wrote for it."""

NARRATORS = {
    "copy a story": lambda training, stories: [training[n] for n in range(len(stories))],
    "constant": lambda training, stories: [stories[0]] * len(stories),
    "pad": lambda training, stories: [[*story, *training[0], *training[-1]] for story in stories],
    "repeat": lambda training, stories: [[*story, *story] for story in stories],
    "two events": lambda training, stories: [[story[0], story[-1]] for story in stories],
}
"""Each is given the training stories, and those that a sound agent told."""


def spoil(writer, contexts, endings):
    return list(map(WRITERS[writer], contexts, endings))
