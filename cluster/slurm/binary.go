package slurm

import (
	"debug/elf"
	"fmt"

	"github.com/lockstep/lockstep/cluster/internal/program"
	"github.com/lockstep/lockstep/internal/hint"
)

const binaryHint = "name a build for the nodes with {Binary}, " +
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
type binary program.Program

func inspect(path string) (binary, error) {
	p, err := program.Inspect(path)
	if err != nil {
		return binary{}, hint.With(err, binaryHint, "<theirs>")
	}
	return binary(p), nil
}

// runsOn gives the benefit of the doubt to a node whose architecture is not known.
func (b binary) runsOn(n node) error {
	if arch, known := architectures[n.arch]; known && arch.machine != b.Machine {
		return hint.With(fmt.Errorf("%s is not built for %s, whose processor is %s", b.Path, n.Name, n.arch), binaryHint, arch.goarch)
	}
	return nil
}
