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
	fileVersion = 1
	maxFileSize = 1 << 20
)

// ReadJob reads a job file, which docs/run.md describes. Its errors begin with name and the line.
// A variable that the file lists without a value gets this process's.
func ReadJob(name string, r io.Reader) (Job, error) {
	source, err := io.ReadAll(io.LimitReader(text.Decode(r), maxFileSize+1))
	if err != nil {
		return Job{}, err
	} else if len(source) > maxFileSize {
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
		return Job{}, cmp.Or(findLine(name, source, tabIndent, "the line is indented with a tab", "indent with spaces"),
			hint.With(syntaxError(name, err), "check the indentation, and quote any text that has ': ' or starts with a sign"))
	}
	f := &file{name: name}
	if err := decoder.Decode(&another); err == nil && another.Content[0].ShortTag() != "!!null" {
		f.fail(&another, "put each job in a file of its own", "a second document begins")
	} else if err != nil && !errors.Is(err, io.EOF) {
		return Job{}, syntaxError(name, err)
	}
	job := f.job(document.Content[0])
	return job, f.err
}

const rolesHint = "a job needs at least: roles: {trainer: {command: [python, train.py]}}"

func (f *file) job(n *yaml.Node) (job Job) {
	if version, ok := f.mapping(n, "the job")["version"]; ok && f.integer(version, "version", 1) > fileVersion {
		f.fail(version, "upgrade Lockstep", "the file has version %s, and this program reads version %d", version.Value, fileVersion)
	}
	keys := f.fields(n, "the job", "version", "roles", "placement", "env", "max-restarts", "grace", "stall-timeout", "hang-timeout")
	shared := f.env(keys["env"])
	roles := f.mapping(keys["roles"], "roles")
	if len(roles) == 0 {
		f.fail(n, rolesHint, "the job has no roles")
	}
	for _, name := range inOrder(roles) {
		role := f.role(name, roles[name])
		role.Env = slices.Concat(shared, role.Env)
		job.Roles = append(job.Roles, role)
	}
	job.Groups = f.groups(keys["placement"], inOrder(roles))
	job.MaxRestarts = f.integer(keys["max-restarts"], "max-restarts", 0)
	if job.Grace = f.duration(keys["grace"], "grace"); job.Grace == 0 && keys["grace"] != nil {
		f.fail(keys["grace"], "give it a moment, such as 1s, or leave it out", "grace must be more than zero")
	}
	job.StallTimeout = f.duration(keys["stall-timeout"], "stall-timeout")
	job.HangTimeout = f.duration(keys["hang-timeout"], "hang-timeout")
	return job
}

var roleName = regexp.MustCompile(`^[\pL\pN_.-]+$`)

func (f *file) role(name string, n *yaml.Node) Role {
	if !roleName.MatchString(name) {
		f.fail(n, "use letters, digits, '-', '_' and '.'", "%q cannot name a role", name)
	}
	keys := f.fields(n, "role "+name, "command", "count", "cpus", "gpus", "resources", "env")
	role := Role{Name: name, Command: f.command(keys["command"]), Env: f.env(keys["env"]), Count: f.integer(keys["count"], "count", 1)}
	if len(role.Command) == 0 {
		f.fail(n, "add one, as in command: [python, train.py]", "role %s has no command", name)
	} else if program := role.Command[0]; !strings.Contains(program, "/") && (strings.Contains(program, " ") || strings.HasSuffix(program, ".py")) {
		f.fail(keys["command"], "write [python, train.py] with commas, or python train.py without brackets", "%q is not a program", program)
	}

	role.Resources = cluster.Resources{CPUs: f.amount(keys["cpus"], "cpus", 1), GPUs: f.amount(keys["gpus"], "gpus", 0)}
	if gpus := role.Resources.GPUs; gpus > 1 && gpus != float64(int(gpus)) {
		f.fail(keys["gpus"], "give a whole number, or a share of one GPU", "a rank cannot have %v GPUs", gpus)
	}
	custom := f.mapping(keys["resources"], "resources")
	for _, resource := range inOrder(custom) {
		if builtIn := strings.TrimSuffix(strings.ToLower(resource), "s") + "s"; builtIn == "cpus" || builtIn == "gpus" {
			f.fail(custom[resource], "write "+builtIn+" beside count", "%s is not a custom resource", resource)
		}
		if role.Resources.Custom == nil {
			role.Resources.Custom = map[string]float64{}
		}
		role.Resources.Custom[resource] = f.amount(custom[resource], resource, 0)
	}
	return role
}

// needsShell matches a word that only a shell would give its meaning.
var needsShell = regexp.MustCompile(`^(\$[\w{(].*|\|\|?|&&?|;|\d?>>?(&\d)?|<)$`)

// command reads a list of words, or text that it splits at spaces outside quotes.
func (f *file) command(n *yaml.Node) (words []string) {
	if n == nil || n.Kind == yaml.SequenceNode {
		for _, word := range f.list(n, "command") {
			words = append(words, f.text(word, "each word of a command"))
		}
		return words
	}
	words, err := shellquote.Split(f.text(n, "command"))
	if err != nil {
		f.fail(n, "close the quote, or write the command as a list", "cannot split the command: %v", strings.ToLower(err.Error()))
	}
	for i, word := range words {
		if i == 0 && strings.Contains(word, "=") || needsShell.MatchString(word) && !slices.Contains(words[:i], "-c") {
			f.fail(n, "put variables under env, or write [sh, -c, '...']; in a list, every word is plain text", "no shell reads the command, so %q would be plain text", word)
		}
	}
	return words
}

func (f *file) env(n *yaml.Node) (env []string) {
	variables := f.mapping(n, "env")
	for _, name := range inOrder(variables) {
		value := variables[name]
		text, set := f.text(value, name), true
		if value.ShortTag() == "!!null" {
			text, set = os.LookupEnv(name)
		}
		if name == "" || strings.ContainsAny(name, "=\x00") {
			f.fail(value, "write NAME: value", "%q cannot name a variable", name)
		} else if !set {
			f.fail(value, "set it, or give it a value here; '' is the empty one", "%s has no value, and the environment has none to pass on", name)
		}
		env = append(env, name+"="+text)
	}
	return env
}

var placements = map[string]cluster.Placement{"together": cluster.Together, "spread": cluster.Spread}

// groups reads entries such as "together: [trainer, rollout]".
func (f *file) groups(n *yaml.Node, roles []string) (groups []cluster.Group) {
	placed := map[string]bool{}
	for _, entry := range f.list(n, "placement, as in [{together: [a, b]}, {spread: [c]}],") {
		keys := f.fields(entry, "a placement", slices.Sorted(maps.Keys(placements))...)
		for _, key := range inOrder(keys) {
			group, members := cluster.Group{Placement: placements[key]}, []*yaml.Node{keys[key]}
			if keys[key].Kind != yaml.ScalarNode {
				members = f.list(keys[key], key)
			}
			for _, member := range members {
				name := f.text(member, "a role's name")
				if !slices.Contains(roles, name) {
					f.fail(member, suggest(name, roles), "there is no role %q", name)
				} else if placed[name] {
					f.fail(member, "list each role once", "role %s is placed twice", name)
				}
				group.Roles, placed[name] = append(group.Roles, name), true
			}
			groups = append(groups, group)
		}
	}
	return groups
}
