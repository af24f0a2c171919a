// Package dataset finds the files that paths, globs and directories stand for, as load_dataset does.
package dataset

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A Listing is the files that some paths stand for.
type Listing struct {
	Files    []string
	Warnings []string
}

// Resolve expands globs and directories, keeping the order of the paths.
func Resolve(paths []string, split string) (*Listing, error) {
	if len(paths) == 0 {
		return nil, hint.With(errors.New("no data to read"), "name a file, a directory or a glob")
	}
	var expanded []string
	for _, path := range paths {
		matched, err := expand(path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		expanded = append(expanded, matched...)
	}

	l := new(Listing)
	for _, path := range expanded {
		index := strings.TrimSuffix(path, ".bin") + ".idx"
		var err error
		switch {
		case path != source.StdinPath && isDirectory(path):
			err = l.addDirectory(path, split)
		case split != "" && split != trainSplit:
			err = errNoSplits(split)
		case !strings.HasSuffix(path, ".bin") || !exists(index):
			l.Files = append(l.Files, path)
		case !slices.Contains(expanded, index): // corpus.* names both of Megatron's files
			l.Files = append(l.Files, index)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	return l, l.check()
}

// expand returns the existing paths that one stands for.
func expand(path string) ([]string, error) {
	_, err := os.Stat(path)
	switch {
	case err == nil, path == source.StdinPath:
		return []string{path}, nil
	case exists(path + ".idx"):
		return []string{path + ".idx"}, nil // Megatron names a dataset by its prefix
	case strings.Contains(path, "://"):
		return nil, hint.With(errors.New("only local files can be read"), "download the data first")
	case !strings.ContainsAny(path, "*?[{"):
		return nil, fault.OfOpen(err)
	}
	matched, err := glob(doublestar.SplitPattern(filepath.Clean(path)))
	if err == nil && len(matched) == 0 {
		err = errors.New("the glob matches nothing")
	}
	if err != nil {
		return nil, hint.With(err, "check the pattern, and the directory that it starts from")
	}
	return matched, nil
}

// glob returns what load_dataset would take for a pattern, in its order. A ** stands for
// all the files below, so the directories that it matches are left out.
func glob(base, pattern string) ([]string, error) {
	pattern = filepath.Clean(pattern)
	options := []doublestar.GlobOption{doublestar.WithFailOnIOErrors()}
	if strings.Contains(pattern, "**") {
		options = append(options, doublestar.WithFilesOnly(), doublestar.WithNoFollow())
	}
	matched, err := doublestar.Glob(os.DirFS(base), pattern, options...)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	matched = slices.DeleteFunc(matched, func(path string) bool { return ignoredParts(path) > ignoredParts(pattern) })
	slices.Sort(matched)
	for i, path := range matched {
		matched[i] = filepath.Join(base, path)
	}
	return matched, err
}

// ignoredParts counts the parts of a path that load_dataset passes over unless they are
// asked for: hidden ones, directories such as __pycache__, and the files that describe a dataset.
func ignoredParts(path string) (n int) {
	parts := strings.Split(path, "/")
	for i, part := range parts {
		if strings.HasPrefix(part, ".") || strings.HasPrefix(part, "__") && i < len(parts)-1 {
			n++
		}
	}
	descriptions := []string{"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
	if slices.Contains(descriptions, parts[len(parts)-1]) {
		n++
	}
	return n
}

// check looks for files that are unlikely to be meant together.
func (l *Listing) check() error {
	seen := map[string]bool{}
	for _, path := range l.Files {
		isCache, _ := filepath.Match("cache-*.arrow", filepath.Base(path))
		switch {
		case seen[path] && path == source.StdinPath:
			return hint.With(errors.New("standard input is named twice"), "give - once")
		case seen[filepath.Clean(path)]:
			l.Warnings = append(l.Warnings, path+": named twice, so its rows count twice")
		case isCache && len(l.Files) > 1 && exists(filepath.Join(filepath.Dir(path), stateFile)):
			l.Warnings = append(l.Warnings,
				path+": a cache left by Dataset.map, not a shard; name the directory to leave it out")
		}
		seen[filepath.Clean(path)] = true
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func isDirectory(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
