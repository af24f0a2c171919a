package launch

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"
	"go.yaml.in/yaml/v3"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/text"
)

const (
	// jobFileVersion is the newest version of the format that this program reads.
	jobFileVersion = 1
	// maxJobFileBytes is far above any real job file. It stops a data file that was named by mistake from being parsed.
	maxJobFileBytes = 1 << 20
)

// ReadJob reads a job file, which docs/run.md describes. Its errors begin with the given name and
// the number of the line. A variable that the file lists without a value gets its value from this
// process's environment.
func ReadJob(name string, r io.Reader) (Job, error) {
	source, err := io.ReadAll(io.LimitReader(text.Decode(r), maxJobFileBytes+1))
	if err != nil {
		return Job{}, err
	} else if len(source) > maxJobFileBytes {
		return Job{}, hint.With(fmt.Errorf("%s: a job file has at most 1 MiB", name), "name the YAML file that lists the job's roles")
	}

	if err := checkEncoding(name, source); err != nil {
		return Job{}, err
	}

	var document, another yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(source))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return Job{}, hint.With(fmt.Errorf("%s: the file is empty", name), rolesHint)
	} else if err != nil {
		return Job{}, cmp.Or(errorAtFirstLine(name, source, isIndentedWithTab, "the line is indented with a tab", "indent with spaces"),
			hint.With(syntaxError(name, err), "check the indentation, and quote any text that has ': ' or starts with a sign"))
	}
	y := &yamlReader{fileName: name}
	if err := decoder.Decode(&another); err == nil && another.Content[0].ShortTag() != "!!null" {
		y.fail(&another, "put each job in a file of its own", "a second document begins")
	} else if err != nil && !errors.Is(err, io.EOF) {
		return Job{}, syntaxError(name, err)
	}
	job := y.job(document.Content[0])
	return job, y.err
}

const rolesHint = "a job needs at least: roles: {trainer: {command: [python, train.py]}}"

func (y *yamlReader) job(n *yaml.Node) (job Job) {
	if version, ok := y.mapping(n, "the job")["version"]; ok && y.integer(version, "version", 1) > jobFileVersion {
		y.fail(version, "upgrade Lockstep", "the file has version %s, and this program reads version %d", version.Value, jobFileVersion)
	}
	keys := y.fields(n, "the job", "version", "roles", "placement", "env", "max-restarts", "grace", "stall-timeout", "hang-timeout")
	shared := y.env(keys["env"])
	roles := y.mapping(keys["roles"], "roles")
	if len(roles) == 0 {
		y.fail(n, rolesHint, "the job has no roles")
	}
	for _, name := range keysInFileOrder(roles) {
		role := y.role(name, roles[name])
		role.Env = slices.Concat(shared, role.Env)
		job.Roles = append(job.Roles, role)
	}
	job.Groups = y.groups(keys["placement"], keysInFileOrder(roles))
	job.MaxRestarts = y.integer(keys["max-restarts"], "max-restarts", 0)
	if job.Grace = y.duration(keys["grace"], "grace"); job.Grace == 0 && keys["grace"] != nil {
		y.fail(keys["grace"], "give it a moment, such as 1s, or leave it out", "grace must be more than zero")
	}
	job.StallTimeout = y.duration(keys["stall-timeout"], "stall-timeout")
	job.HangTimeout = y.duration(keys["hang-timeout"], "hang-timeout")
	return job
}

var roleName = regexp.MustCompile(`^[\pL\pN_.-]+$`)

func (y *yamlReader) role(name string, n *yaml.Node) Role {
	if !roleName.MatchString(name) {
		y.fail(n, "use letters, digits, '-', '_' and '.'", "%q cannot name a role", name)
	}
	keys := y.fields(n, "role "+name, "command", "count", "cpus", "gpus", "resources", "env")
	role := Role{Name: name, Command: y.command(keys["command"]), Env: y.env(keys["env"]), Count: y.integer(keys["count"], "count", 1)}
	if len(role.Command) == 0 {
		y.fail(n, "add one, as in command: [python, train.py]", "role %s has no command", name)
	} else if program := role.Command[0]; !strings.Contains(program, "/") && (strings.Contains(program, " ") || strings.HasSuffix(program, ".py")) {
		y.fail(keys["command"], "write [python, train.py] with commas, or python train.py without brackets", "%q is not a program", program)
	}

	role.Resources = cluster.Resources{CPUs: y.amount(keys["cpus"], "cpus", 1), GPUs: y.amount(keys["gpus"], "gpus", 0)}
	if gpus := role.Resources.GPUs; gpus > 1 && gpus != float64(int(gpus)) {
		y.fail(keys["gpus"], "give a whole number, or a share of one GPU", "a rank cannot have %v GPUs", gpus)
	}
	custom := y.mapping(keys["resources"], "resources")
	for _, resource := range keysInFileOrder(custom) {
		if builtIn := strings.TrimSuffix(strings.ToLower(resource), "s") + "s"; builtIn == "cpus" || builtIn == "gpus" {
			y.fail(custom[resource], "write "+builtIn+" beside count", "%s is not a custom resource", resource)
		}
		if role.Resources.Custom == nil {
			role.Resources.Custom = map[string]float64{}
		}
		role.Resources.Custom[resource] = y.amount(custom[resource], resource, 0)
	}
	return role
}

// needsShell matches a word that has its intended meaning only in a shell, such as a pipe or a variable.
var needsShell = regexp.MustCompile(`^(\$[\w{(].*|\|\|?|&&?|;|\d?>>?(&\d)?|<)$`)

// command reads a command, which is either a list of words or a text. A text is split at the spaces
// that are outside quotes.
func (y *yamlReader) command(n *yaml.Node) (words []string) {
	if n == nil || n.Kind == yaml.SequenceNode {
		for _, word := range y.list(n, "command") {
			words = append(words, y.text(word, "each word of a command"))
		}
		return words
	}
	words, err := shellquote.Split(y.text(n, "command"))
	if err != nil {
		y.fail(n, "close the quote, or write the command as a list", "cannot split the command: %v", strings.ToLower(err.Error()))
	}
	for i, word := range words {
		if i == 0 && strings.Contains(word, "=") || needsShell.MatchString(word) && !slices.Contains(words[:i], "-c") {
			y.fail(n, "put variables under env, or write [sh, -c, '...']; in a list, every word is plain text", "no shell reads the command, so %q would be plain text", word)
		}
	}
	return words
}

func (y *yamlReader) env(n *yaml.Node) (env []string) {
	variables := y.mapping(n, "env")
	for _, name := range keysInFileOrder(variables) {
		value := variables[name]
		text, set := y.text(value, name), true
		if value.ShortTag() == "!!null" {
			text, set = os.LookupEnv(name)
		}
		if name == "" || strings.ContainsAny(name, "=\x00") {
			y.fail(value, "write NAME: value", "%q cannot name a variable", name)
		} else if !set {
			y.fail(value, "set it, or give it a value here; '' is the empty one", "%s has no value, and the environment has none to pass on", name)
		}
		env = append(env, name+"="+text)
	}
	return env
}

var placements = map[string]cluster.Placement{"together": cluster.Together, "spread": cluster.Spread}

// groups reads entries such as "together: [trainer, rollout]".
func (y *yamlReader) groups(n *yaml.Node, roles []string) (groups []cluster.Group) {
	placed := map[string]bool{}
	for _, entry := range y.list(n, "placement, as in [{together: [a, b]}, {spread: [c]}],") {
		keys := y.fields(entry, "a placement", slices.Sorted(maps.Keys(placements))...)
		for _, key := range keysInFileOrder(keys) {
			group, members := cluster.Group{Placement: placements[key]}, []*yaml.Node{keys[key]}
			if keys[key].Kind != yaml.ScalarNode {
				members = y.list(keys[key], key)
			}
			for _, member := range members {
				name := y.text(member, "a role's name")
				if !slices.Contains(roles, name) {
					y.fail(member, suggestName(name, roles), "there is no role %q", name)
				} else if placed[name] {
					y.fail(member, "list each role once", "role %s is placed twice", name)
				}
				group.Roles, placed[name] = append(group.Roles, name), true
			}
			groups = append(groups, group)
		}
	}
	return groups
}
