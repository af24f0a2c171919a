package dataset

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/text"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

const (
	trainSplit = "train"
	stateFile  = "state.json"
	dictFile   = "dataset_dict.json"
	fixByName  = "name the files themselves, or a glob"
)

// addDirectory adds the files that load_from_disk or load_dataset would read from a directory.
func (l *Listing) addDirectory(dir, split string) error {
	switch {
	case exists(filepath.Join(dir, dictFile)):
		return l.addSavedDict(dir, split)
	case exists(filepath.Join(dir, stateFile)):
		return l.addSaved(dir, split)
	}
	files, err := l.cardFiles(dir, split)
	if files == nil && err == nil {
		files, err = l.filesByName(dir, split)
	}
	l.Files = append(l.Files, files...)
	return err
}

// addSavedDict adds one split of DatasetDict.save_to_disk.
func (l *Listing) addSavedDict(dir, split string) error {
	var dict struct{ Splits []string }
	if err := readDescription(dir, dictFile, &dict); err != nil {
		return err
	}
	split, err := chooseSplit(dict.Splits, split)
	if err != nil {
		return err
	}
	if err := l.addSaved(filepath.Join(dir, split), ""); err != nil {
		return fmt.Errorf("split %q: %w", split, err)
	}
	return nil
}

// addSaved adds the shards of Dataset.save_to_disk. Other Arrow files there are caches.
func (l *Listing) addSaved(dir, split string) error {
	var state struct {
		Shards  []struct{ Filename string } `json:"_data_files"`
		Indices []json.RawMessage           `json:"_indices_data_files"`
		Split   string                      `json:"_split"`
	}
	switch err := readDescription(dir, stateFile, &state); {
	case err != nil:
		return err
	case len(state.Shards) == 0:
		return hint.With(errors.New(stateFile+" lists no shards"), "save the dataset again, or "+fixByName)
	case len(state.Indices) > 0:
		return hint.With(errors.New("a saved dataset with an indices file is not supported"), "load it and save it again")
	case split != "" && split != cmp.Or(state.Split, trainSplit) && split != filepath.Base(dir):
		return errNoSplits(split)
	}
	for _, shard := range state.Shards {
		l.Files = append(l.Files, filepath.Join(dir, shard.Filename))
	}
	return nil
}

func readDescription(dir, name string, into any) error {
	data, err := readText(filepath.Join(dir, name))
	if err != nil {
		return fmt.Errorf("%s: %w", name, fault.OfOpen(err))
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%s: %w", name, fault.Damaged("%v", err))
	}
	return nil
}

// chooseSplit returns the split asked for, or else train, or else the only one.
func chooseSplit(splits []string, want string) (string, error) {
	if want == "" && len(splits) == 1 {
		return splits[0], nil
	}
	if want = cmp.Or(want, trainSplit); !slices.Contains(splits, want) {
		return "", hint.With(fmt.Errorf("no split %q among %s", want, fault.Listed(splits)), "choose one with {Split}")
	}
	return want, nil
}

func errNoSplits(split string) error {
	return hint.With(fmt.Errorf("no split %q: it is not a directory of splits", split),
		"leave out {Split}, or name the directory that holds the splits")
}

// Formats maps the endings of data files to their format's name.
var Formats = map[string]string{
	".jsonl": "JSON", ".ndjson": "JSON", ".json": "JSON", ".csv": "CSV", ".tsv": "TSV", ".txt": "text",
	".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow", ".npy": ".npy", ".idx": "Megatron",
}

// filesByName finds a split from the names of the files and directories below dir.
func (l *Listing) filesByName(dir, split string) ([]string, error) {
	all, err := l.dataFiles(dir)
	if err != nil {
		return nil, err
	}
	splits := splitsByName(all)
	if split, err = chooseSplit(slices.Sorted(maps.Keys(splits)), split); err != nil {
		return nil, err
	}
	files := splits[split]
	if slices.ContainsFunc(files, func(path string) bool { return Extension(path) != ".txt" }) {
		files = slices.DeleteFunc(slices.Clone(files), func(path string) bool { return Extension(path) == ".txt" })
		splits[split] = files
	}

	uses := map[string]int{}
	for _, files := range splits {
		for _, path := range files {
			uses[path]++
		}
	}
	for _, path := range files {
		switch a, b := Formats[Extension(files[0])], Formats[Extension(path)]; {
		case a != b:
			return nil, hint.With(fmt.Errorf("it mixes %s (%s) with %s (%s)", a, files[0], b, path), fixByName)
		case uses[path] > 1:
			return nil, hint.With(fmt.Errorf("%s has more than one split's name in its path", path), fixByName)
		}
	}
	if unused := slices.DeleteFunc(all, func(path string) bool { return uses[path] > 0 }); len(unused) > 0 {
		l.Warnings = append(l.Warnings, fmt.Sprintf("%s: left out %s, as part of no split", dir, fault.Listed(unused)))
	}
	for i, path := range files {
		files[i] = filepath.Join(dir, path)
	}
	return files, nil
}

// dataFiles lists the data files below dir, relative to it and sorted.
func (l *Listing) dataFiles(dir string) ([]string, error) {
	var files []string
	err := fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return hint.With(err, "check its permissions")
		case path == ".":
		case entry.IsDir() && ignoredParts(path+"/") > 0:
			return fs.SkipDir
		case entry.IsDir(), ignoredParts(path) > 0:
		case entry.Type() == fs.ModeSymlink && isDirectory(filepath.Join(dir, path)):
			l.Warnings = append(l.Warnings, fmt.Sprintf("%s: left out %q, a link to a directory", dir, path))
		case entry.Name() == stateFile && exists(filepath.Join(dir, filepath.Dir(path), "dataset_info.json")):
			return hint.With(fmt.Errorf("it holds a saved dataset in %s", filepath.Dir(path)), "name that directory")
		case Formats[Extension(path)] != "":
			files = append(files, path)
		}
		return nil
	})
	if err == nil && len(files) == 0 {
		err = hint.With(errors.New("the directory holds no data files"),
			"%s; a directory is searched for %s", fixByName, strings.Join(slices.Sorted(maps.Keys(Formats)), ", "))
	}
	slices.Sort(files)
	return files, err
}

// splitWords are the words in a path that load_dataset takes for each split.
var splitWords = map[string][]string{
	trainSplit:   {"train", "training"},
	"validation": {"validation", "valid", "dev", "val"},
	"test":       {"test", "testing", "eval", "evaluation"},
}

// splitsByName sorts files into splits by the first of load_dataset's rules that finds any:
// the hub's shard names, then directory names, then file names. Its order of files follows
// its order of patterns, so they are the same here.
func splitsByName(files []string) map[string][]string {
	splits := map[string][]string{}
	const number = "[0-9][0-9][0-9][0-9][0-9]"
	const shard = "-" + number + "-of-" + number + "*.*"
	for _, path := range files {
		if doublestar.MatchUnvalidated("data/*"+shard, path) {
			split, _, _ := strings.Cut(filepath.Base(path), "-")
			splits[split] = append(splits[split], path)
		}
	}
	for _, patterns := range [][]string{
		{"**/WORD/**/*", "**/WORD~*/**/*", "**/*~WORD/**/*", "**/*~WORD~*/**/*"},
		{"**/WORD~*", "**/*~WORD~*"},
	} {
		if len(splits) > 0 {
			return splits
		}
		for split, words := range splitWords {
			for _, word := range words {
				for _, pattern := range patterns {
					pattern = strings.NewReplacer("WORD", word, "~", `[\-._ 0-9]`).Replace(pattern)
					for _, path := range files {
						if strings.Contains(path, word) && doublestar.MatchUnvalidated(pattern, path) {
							splits[split] = append(splits[split], path)
						}
					}
				}
			}
		}
	}
	if len(splits) == 0 {
		splits[trainSplit] = slices.Clone(files)
	}
	return splits
}

func readText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(text.Decode(bytes.NewReader(data)))
}

// Extension returns the lower-case ending that names a file's format: .csv for a.CSV.gz.
func Extension(path string) string {
	path = strings.ToLower(path)
	switch ext := filepath.Ext(path); ext {
	case ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4":
		return filepath.Ext(strings.TrimSuffix(path, ext))
	default:
		return ext
	}
}
