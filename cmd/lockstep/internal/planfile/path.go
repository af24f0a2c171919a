package planfile

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/internal/hint"
)

// CheckPath reports a path that a plan must not replace: anything but a regular file, one of
// the inputs, or a file in an input directory other than an earlier plan. The input "-" is standard
// input.
func CheckPath(path string, inputs []string) error {
	target, err := os.Stat(path)
	if err != nil {
		return nil //nolint:nilerr // nothing to replace; Save reports a path that it cannot write
	}
	if !target.Mode().IsRegular() {
		return hint.With(fmt.Errorf("%s: not a regular file", path), "give -o the name of a file, such as plan.safetensors")
	}
	taken := []os.FileInfo{target}
	if !isPlan(path) {
		taken = append(taken, directories(path)...)
	}
	for _, input := range inputs {
		source, err := os.Stat(input)
		if input == "-" {
			source, err = os.Stdin.Stat()
		}
		for _, info := range taken {
			if err == nil && os.SameFile(source, info) {
				return hint.With(fmt.Errorf("%s: the plan would replace its own input", path), "give -o another name")
			}
		}
	}
	return nil
}

// directories returns the directories that hold a path, at any depth.
func directories(path string) (infos []os.FileInfo) {
	path, err := filepath.Abs(path)
	for err == nil && path != filepath.Dir(path) {
		path = filepath.Dir(path)
		if info, err := os.Stat(path); err == nil {
			infos = append(infos, info)
		}
	}
	return infos
}

func isPlan(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	head, _ := io.ReadAll(io.LimitReader(file, 256))
	return bytes.Contains(head, []byte(`"format":"lockstep.`))
}
