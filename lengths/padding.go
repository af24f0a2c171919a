package lengths

import (
	"fmt"

	"github.com/lockstep/lockstep/lengths/internal/rows"
)

// A paddingCheck looks for padding that no mask declares. Padding to a fixed size, or to
// the longest row of each batch, leaves nearly every row as long as the one before it.
type paddingCheck struct {
	first         *rows.File
	rows, repeats int
	last          int32
}

func (c *paddingCheck) add(f *rows.File, b *rows.Block) {
	if !b.Unmasked {
		return
	}
	if c.first == nil {
		c.first, c.last = f, -1
	}
	for _, length := range b.Lengths {
		if length == c.last {
			c.repeats++
		}
		c.last = length
	}
	c.rows += len(b.Lengths)
}

func (c *paddingCheck) warnings() []string {
	if c.rows < 3 || 5*c.repeats < 4*(c.rows-1) {
		return nil
	}
	finding := fmt.Sprintf("%d of %d rows are as long as the row before", c.repeats, c.rows)
	if c.repeats == c.rows-1 {
		finding = fmt.Sprintf("all %d rows have %d tokens", c.rows, c.last)
	}
	return []string{fmt.Sprintf("%s: %s, and there is no attention mask; if they are padded, "+
		"the padding is counted: tokenize without it, or keep attention_mask", c.first.Name(), finding)}
}
