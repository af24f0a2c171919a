// Package program finds the binary that an engine ships to its nodes.
package program

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
)

// A Program is a file that Linux can run.
type Program struct {
	Path    string // absolute, so that no command takes it for an option
	Machine elf.Machine
}

// Inspect reads the header of a program, by default this one.
func Inspect(path string) (p Program, err error) {
	if path == "" {
		p.Path, err = os.Executable()
	} else {
		p.Path, err = filepath.Abs(path)
	}
	if err != nil {
		return p, err
	}
	file, err := os.Open(p.Path)
	if err != nil {
		return p, err
	}
	defer file.Close()
	header, err := elf.NewFile(file)
	if err != nil || header.OSABI != elf.ELFOSABI_NONE && header.OSABI != elf.ELFOSABI_LINUX {
		return p, fmt.Errorf("%s is not a Linux program, so the nodes cannot run it", p.Path)
	}
	p.Machine = header.Machine
	return p, nil
}
