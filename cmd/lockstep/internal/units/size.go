// Package units reads sizes and rates as people write them. Both types are flags.
package units

import (
	"errors"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// A Size is a number of bytes: 4096, 500MB or 1.5GiB.
type Size int64

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?(?:E\+?\d\d?)?) ?(?:([KMGT])(I?)(B?)|B?)$`)

// Type names the value in a command's help.
func (b *Size) Type() string { return "size" }

func (b *Size) String() string { return strconv.FormatInt(int64(*b), 10) }

// Set rounds down to a whole byte.
func (b *Size) Set(text string) error {
	match := sizePattern.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if match == nil {
		return errors.New("give bytes, or a size such as 2GiB or 500MB")
	}
	digits, prefix, binary, unit := match[1], match[2], match[3], match[4]
	if prefix != "" && binary+unit == "" {
		return errors.New("say " + digits + prefix + "iB for powers of 1024, or " + digits + prefix + "B for powers of 1000")
	}
	base := big.NewRat(1000, 1)
	if binary != "" {
		base.SetInt64(1024)
	}
	size, ok := new(big.Rat).SetString(digits)
	if !ok {
		return errors.New("too many digits")
	}
	if prefix != "" {
		for range strings.Index("KMGT", prefix) + 1 {
			size.Mul(size, base)
		}
	}
	whole := new(big.Int).Quo(size.Num(), size.Denom())
	if !whole.IsInt64() {
		return errors.New("too large")
	}
	*b = Size(whole.Int64())
	return nil
}
