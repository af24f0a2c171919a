package planfile

import (
	"encoding/json"
	"math/big"
	"strings"
)

// maxTicks limits the sum of costs that have fractions. A reader's float64 keeps all digits of such
// a time, and the planner can add up the loads of thousands of actors.
const maxTicks = 1e15

// A Tick is the unit of the whole numbers that the planner counts in. It is the unit of a file's
// costs, divided by ten for each of its decimals.
type Tick struct{ Decimals int }

// tickFor returns the longest tick of which all costs are multiples. If that makes too many ticks,
// as a third written with 16 digits may, it returns the shortest that does not.
func tickFor(costs []*big.Rat) (tick Tick) {
	total := new(big.Rat)
	for _, cost := range costs {
		if !cost.IsInt() {
			decimals, _ := cost.FloatPrec()
			tick.Decimals = max(tick.Decimals, min(decimals, 30))
		}
		total.Add(total, cost)
	}
	for tick.Decimals > 0 && tick.count(total).Cmp(big.NewInt(maxTicks)) > 0 {
		tick.Decimals--
	}
	return tick
}

func (t Tick) perUnit() *big.Int {
	return new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(t.Decimals)), nil)
}

// count returns the ticks in a time that is not negative, rounded up.
func (t Tick) count(time *big.Rat) *big.Int {
	ticks := new(big.Int).Mul(time.Num(), t.perUnit())
	ticks, rest := ticks.QuoRem(ticks, time.Denom(), new(big.Int))
	return ticks.Add(ticks, big.NewInt(int64(rest.Sign())))
}

// Time writes a number of ticks exactly, in the unit of the costs.
func (t Tick) Time(ticks int64) json.Number {
	text := new(big.Rat).SetFrac(big.NewInt(ticks), t.perUnit()).FloatString(t.Decimals)
	if t.Decimals > 0 {
		text = strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
	}
	return json.Number(text)
}
