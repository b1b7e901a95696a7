"""Which files of a folder are trained on."""

import pytest

from thalweg.finetune._data._files import find_files


def find(folder, names, **options):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}\n")
    found = find_files(folder, lambda sentence: None, out=None, **options)
    return {str(path.relative_to(folder)) for path in found}


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("data.jsonl", "test.jsonl val.csv my_eval.json testSet.jsonl.gz dev/a.jsonl"),
        ("train.jsonl devices.jsonl evaluations_of_wine.csv latest.jsonl", "valid2.jsonl"),
        ("data/train-00000-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        ("train/test_cases.jsonl unit_test_train.jsonl", "train/test.jsonl unit_train_test.jsonl"),
        ("wiki.train.txt", "wiki.test.txt"),
        ("blood-test-results.md notes.md", "test.txt"),
        ("train.csv", "train.xlsx train.py old.zip test.arrow"),
        ("test.jsonl", "README.md plot.png"),
    ],
)
def test_splits_are_found_by_whole_words(tmp_path, trained, others):
    assert find(tmp_path, f"{trained} {others}") == set(trained.split())


@pytest.mark.parametrize(
    ("unreadable", "others"),
    [
        ("train-00000.jsonl.7z", "test-00000.jsonl"),
        ("train/data-0.arrow", "test/data-0.jsonl"),
        ("data.xlsx", "test.csv"),
        ("part-2.jsonl.lz4", "part-1.jsonl"),
    ],
)
def test_a_split_or_shard_that_cannot_be_read_is_refused(tmp_path, unreadable, others):
    with pytest.raises(ValueError, match=f"{unreadable}: is part of the data"):
        find(tmp_path, f"{unreadable} {others}")


def test_a_train_split_of_an_unknown_kind_does_not_leave_the_test_split(tmp_path):
    with pytest.raises(ValueError, match="holds no"):
        find(tmp_path, "train.records test.jsonl")


def test_a_folder_given_as_held_out_data_gives_its_held_out_splits(tmp_path):
    assert find(tmp_path, "train.jsonl test.jsonl", held_out=True) == {"test.jsonl"}


@pytest.mark.parametrize("name", ["book.txt", "train.parquet"])
def test_a_git_lfs_pointer_is_refused(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    for data in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=f"{name}: is a Git LFS pointer.*git lfs pull"):
            find_files(data, print, out=None)
