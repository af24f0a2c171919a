package slurm

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/internal/hint"
)

const binaryHint = "name a build for the nodes with --binary (in Go, slurm.Engine.Binary), " +
	"made with CGO_ENABLED=0 GOOS=linux GOARCH=%s"

// architectures are those that Go builds for, by the names that Slurm reports.
var architectures = map[string]struct {
	machine elf.Machine
	goarch  string
}{
	"x86_64":  {elf.EM_X86_64, "amd64"},
	"aarch64": {elf.EM_AARCH64, "arm64"},
	"ppc64le": {elf.EM_PPC64, "ppc64le"},
	"riscv64": {elf.EM_RISCV, "riscv64"},
	"s390x":   {elf.EM_S390, "s390x"},
}

// A binary is a Linux program to ship.
type binary struct {
	path    string
	machine elf.Machine
}

// inspect reads the header of a program, by default this one.
func inspect(path string) (b binary, err error) {
	if path == "" {
		b.path, err = os.Executable()
	} else {
		b.path, err = filepath.Abs(path) // which sbcast cannot take for an option
	}
	if err != nil {
		return b, err
	}
	file, err := os.Open(b.path)
	if err != nil {
		return b, hint.With(err, binaryHint, "<theirs>")
	}
	defer file.Close()
	header, err := elf.NewFile(file)
	if err != nil || header.OSABI != elf.ELFOSABI_NONE && header.OSABI != elf.ELFOSABI_LINUX {
		return b, hint.With(fmt.Errorf("%s is not a Linux program, so Slurm's nodes cannot run it", b.path), binaryHint, "<theirs>")
	}
	b.machine = header.Machine
	return b, nil
}

// runsOn gives the benefit of the doubt to a node whose architecture is not known.
func (b binary) runsOn(n node) error {
	if arch, known := architectures[n.arch]; known && arch.machine != b.machine {
		return hint.With(fmt.Errorf("%s is not built for %s, whose processor is %s", b.path, n.Name, n.arch), binaryHint, arch.goarch)
	}
	return nil
}
