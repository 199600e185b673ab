from pipeline import events


def offered(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def test_the_public_names_are_the_intended_ones():
    names = "Event EventLog EventLogError EventReader Histogram first_event_time read_events"
    assert events.__all__ == names.split()
    for name in events.__all__:
        assert getattr(events, name).__name__ == name and getattr(events, name).__doc__


def test_classes_offer_only_the_intended_members(tmp_path):
    assert offered(events.EventLog(tmp_path)) == (
        "aclose aflush close dropped flush graph histogram image mark scalar text video"
    )
    assert offered(events.EventReader(tmp_path)) == "cut follow read"
    assert offered(events.Event) == "kind run step tag value wall_time"
    assert offered(events.Histogram) == "counts edges"
