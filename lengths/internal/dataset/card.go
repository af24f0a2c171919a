package dataset

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// A card is the YAML at the top of a hub dataset's README.md. Where it lists
// configurations, they decide which files make up each split.
type card struct {
	Configs []cardConfig
}

type cardConfig struct {
	Name      string `yaml:"config_name"`
	Default   bool
	DataDir   string     `yaml:"data_dir"`
	DataFiles cardSplits `yaml:"data_files"`
}

// cardSplits holds the globs of each split.
type cardSplits map[string]cardGlobs

// UnmarshalYAML takes a list of splits, or bare globs, which are the train split.
func (s *cardSplits) UnmarshalYAML(node *yaml.Node) error {
	var globs cardGlobs
	if node.Decode(&globs) == nil {
		*s = cardSplits{trainSplit: globs}
		return nil
	}
	var splits []struct {
		Split string
		Path  cardGlobs
	}
	err := node.Decode(&splits)
	*s = cardSplits{}
	for _, split := range splits {
		(*s)[split.Split] = split.Path
	}
	return err
}

type cardGlobs []string

// UnmarshalYAML takes one glob or a list.
func (g *cardGlobs) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode {
		*g = cardGlobs{node.Value}
		return nil
	}
	return node.Decode((*[]string)(g))
}

// cardFiles returns the files of a split as the directory's card lists them, or nil if it has
// no card that does.
func (l *Listing) cardFiles(dir, split string) ([]string, error) {
	config, err := readCard(dir)
	if config == nil {
		return nil, err
	}
	dir = filepath.Join(dir, config.DataDir)
	if config.DataFiles == nil {
		return l.filesByName(dir, split)
	}
	if split, err = chooseSplit(slices.Sorted(maps.Keys(config.DataFiles)), split); err != nil {
		return nil, err
	}
	var files []string
	for _, pattern := range config.DataFiles[split] {
		matched, err := glob(dir, pattern)
		if err != nil {
			return nil, hint.With(fmt.Errorf("README.md: %s: %w", pattern, err), fixByName)
		}
		matched = slices.DeleteFunc(matched, func(path string) bool { return Formats[Extension(path)] == "" })
		if len(matched) == 0 {
			return nil, hint.With(fmt.Errorf("README.md puts %s in split %q, and no data file matches", pattern, split),
				"download the rest of the dataset, or "+fixByName)
		}
		files = append(files, matched...)
	}
	return files, nil
}

// readCard returns the default configuration, or nil if the directory declares none.
func readCard(dir string) (*cardConfig, error) {
	readme, err := readText(filepath.Join(dir, "README.md"))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("README.md: %w", fault.OfOpen(err))
	}
	front, opened := strings.CutPrefix(strings.TrimSpace(string(readme)), "---")
	front, _, closed := strings.Cut(front, "\n---")
	if !opened || !closed {
		return nil, nil
	}
	var c card
	if err := yaml.Unmarshal([]byte(front), &c); err != nil {
		return nil, hint.With(fmt.Errorf("README.md: %w", err), "correct its front matter, or "+fixByName)
	}
	var names []string
	for _, config := range c.Configs {
		if config.Default || config.Name == "default" || len(c.Configs) == 1 {
			return &config, nil
		}
		names = append(names, config.Name)
	}
	if names == nil {
		return nil, nil
	}
	return nil, hint.With(fmt.Errorf("README.md lists the configurations %s, and no default", fault.Listed(names)),
		"name one's own directory, or its files")
}
