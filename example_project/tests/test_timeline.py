from demo.timeline import LABEL_WIDTH, Span, draw, peak


def test_the_peak_counts_overlaps_and_not_neighbours_or_waiters():
    assert peak([Span(0, 0, 1), Span(0, 1, 2), Span(0)]) == 1
    assert peak([Span(0, 0, 1.5), Span(0, 1, 2), Span(0, 1.2)]) == 3


def test_the_picture_shows_turns_waits_and_their_sum():
    lanes = {"a": [Span(0, 0, 3), Span(0, 3, 5)], "b": [Span(1, 4)]}
    colours = dict.fromkeys(lanes, "red")

    picture = draw(lanes, [2.5], colours=colours, now=8, seconds=10, width=LABEL_WIDTH + 12)

    rows = [row[LABEL_WIDTH + 2 :] for row in picture.plain.splitlines()]
    assert rows == ["▆▆▆▄▄", " ···▆▆▆▆", "11112111", "  •", "0 s"]
