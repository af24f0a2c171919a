// Package numbers reads one length a line.
package numbers

import (
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Read reads one length a line.
func Read(f *rows.File, in *source.Input) error {
	if len(in.Head) > 0 {
		if err := f.Bare(); err != nil {
			return err
		}
	}
	f.Lined = true
	for p, err := range source.Pieces(in.Stream, source.WholeLines) {
		if err == nil {
			err = f.Spawn(func(b *rows.Block) error {
				return rows.EachLine(p, b, func(line []byte) error {
					if source.IsComment(line) {
						return nil
					}
					length, err := column.ParseCell(line)
					b.Lengths = append(b.Lengths, length)
					return err
				})
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}
