package jsonfile

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/lockstep/lockstep/internal/hint"
)

var wholeNumbers = json.JoinUnmarshalers(json.UnmarshalFromFunc(decodeWhole[int]), json.UnmarshalFromFunc(decodeWhole[int64]))

// numeral matches the numbers that are cheap to expand exactly.
var numeral = regexp.MustCompile(`^-?\d{1,40}(\.\d{1,40})?([eE][+-]?\d{1,3})?$`)

func decodeWhole[T int | int64](dec *jsontext.Decoder, n *T) error {
	value, err := dec.ReadValue()
	if err != nil {
		return err
	}
	whole, err := parseWhole(value)
	*n = T(whole)
	return err
}

func parseWhole(value jsontext.Value) (int64, error) {
	digits := value
	if value.Kind() == '"' {
		digits = value[1 : len(value)-1]
	}
	if n, err := strconv.ParseInt(string(digits), 10, 64); err == nil {
		return n, nil
	}
	// In quotes, "1.000" may be a spreadsheet's way to write a thousand.
	if !numeral.Match(value) {
		return 0, fmt.Errorf("expected a whole number, found %s", describe(value))
	}
	exact, err := expand(value)
	if err != nil {
		return 0, err
	}
	if !exact.IsInt() {
		return 0, hint.With(fmt.Errorf("%s is not a whole number", value), "round it, or use a smaller unit throughout")
	}
	return exact.Num().Int64(), nil
}

// expand returns the exact value of a numeral in the range of an int64.
func expand(value jsontext.Value) (*big.Rat, error) {
	exact, _ := new(big.Rat).SetString(string(value))
	if exact.Cmp(big.NewRat(math.MaxInt64, 1)) > 0 || exact.Cmp(big.NewRat(math.MinInt64, 1)) < 0 {
		return nil, hint.With(fmt.Errorf("%s does not fit in 64 bits", value), "use a larger unit throughout")
	}
	return exact, nil
}

// A Number is the exact value of a number that may have a fraction, in the range of an int64.
type Number big.Rat

// UnmarshalJSONFrom implements [json.UnmarshalerFrom].
func (n *Number) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	value, err := dec.ReadValue()
	if err != nil {
		return err
	}
	if whole, err := parseWhole(value); err == nil {
		(*big.Rat)(n).SetInt64(whole)
		return nil
	}
	if !numeral.Match(value) {
		return fmt.Errorf("expected a number, found %s", describe(value))
	}
	exact, err := expand(value)
	if err == nil {
		(*big.Rat)(n).Set(exact)
	}
	return err
}

// A Name is a string that may also be written as a whole number, as ranks and ids often are.
// The names 7, 7.0 and "7" are the same.
type Name string

// UnmarshalJSONFrom implements [json.UnmarshalerFrom].
func (n *Name) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if dec.PeekKind() == '"' {
		token, err := dec.ReadToken()
		if err == nil {
			*n = Name(token.String())
		}
		return err
	}
	value, err := dec.ReadValue()
	if err != nil {
		return err
	}
	whole, err := parseWhole(value)
	if err != nil {
		return errors.New("expected a string or a whole number, found " + describe(value))
	}
	*n = Name(strconv.FormatInt(whole, 10))
	return nil
}

// describe shows a short value, and names the kind of any other.
func describe(value jsontext.Value) string {
	if kind := value.Kind(); kind == '{' || kind == '[' || len(value) > 40 {
		return kindNames[kind]
	}
	return string(value)
}

var kindNames = map[jsontext.Kind]string{
	'{': "an object", '[': "a list", '"': "a string", '0': "a number", 't': "true", 'f': "false", 'n': "null",
}
