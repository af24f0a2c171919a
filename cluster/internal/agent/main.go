package agent

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"time"
)

// The first argument of each of the processes that this program can become.
const (
	asKeeper = "lockstep:keeper"
	asAgent  = "lockstep:agent"
	asHost   = "lockstep:functions"
)

// Inherited follows the usual arguments to make an agent serve one connection that it was given
// as its standard input, and open no port.
const Inherited = "inherited"

// config is what an agent is told in its arguments. None of it is secret.
type config struct {
	Driver    PublicKey
	LostAfter time.Duration
}

// Args returns the arguments that make this program an agent for the given driver.
func Args(driver PublicKey, lostAfter time.Duration) []string {
	return []string{asKeeper, encodeWord(config{driver, lostAfter})}
}

// Main takes over the process if it was started with [Args], and otherwise returns.
func Main(functions Functions) {
	if len(os.Args) < 2 {
		return
	}
	var err error
	switch args := os.Args[2:]; os.Args[1] {
	case asKeeper:
		err = keep(args)
	case asAgent:
		err = serve(args)
	case asHost:
		err = host(functions)
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lockstep agent:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// protocol changes whenever an agent and a driver of different builds could misunderstand
// each other.
const protocol = 3

// A Greeting is the one line that an agent prints.
type Greeting struct {
	Protocol int
	Key      PublicKey
	Port     int
	Host     string
	GPUs     string // its CUDA_VISIBLE_DEVICES
}

// ParseGreeting decodes the line that an agent printed.
func ParseGreeting(line string) (Greeting, error) {
	var g Greeting
	if err := decodeWord(line, &g); err != nil {
		return g, fmt.Errorf("the program printed %.200q in place of an agent's greeting", line)
	}
	if g.Protocol != protocol {
		return g, fmt.Errorf("the agent speaks protocol %d and this program %d", g.Protocol, protocol)
	}
	return g, nil
}

// encodeWord gives a value in a form that passes any engine's arguments and logs unchanged.
func encodeWord(value any) string {
	text, _ := json.Marshal(value) // of plain structs, which cannot fail
	return base64.RawURLEncoding.EncodeToString(text)
}

func decodeWord(word string, value any) error {
	text, err := base64.RawURLEncoding.DecodeString(word)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, value)
}
