package units

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// A Rate is bytes a second: 25GB, 25GB/s, or in bits as networks are rated, 200Gbps.
type Rate int64

var bitRatePattern = regexp.MustCompile(`^(.*?)(?:bps|(?i:bits?(?:/s)?))$|^(.*[KMGT])b/s$`)

// Type names the value in a command's help.
func (b *Rate) Type() string { return "rate" }

func (b *Rate) String() string { return strconv.FormatInt(int64(*b), 10) }

// Set refuses 400Gb, which some write for bits and some for bytes.
func (b *Rate) Set(text string) error {
	text = strings.TrimSpace(text)
	size, perByte := strings.TrimSuffix(strings.TrimSuffix(text, "/s"), "ps"), int64(1)
	if match := bitRatePattern.FindStringSubmatch(text); match != nil {
		size, perByte = match[1]+match[2]+"B", 8
	} else if amount, ok := strings.CutSuffix(size, "b"); ok {
		return fmt.Errorf("say %[1]sbps for bits, or %[1]sB/s for bytes", strings.ToUpper(amount))
	}
	var amount Size
	if amount.Set(size) != nil {
		return errors.New("give a rate such as 25GB/s or 200Gbps")
	}
	*b = Rate(int64(amount) / perByte)
	return nil
}
