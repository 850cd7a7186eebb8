package keeper

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// defaultPath is what container runtimes search when the environment has no PATH.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

const taskUmask = 0o022

// command is what a process executes, and as whom.
type command struct {
	Args            rawStrings `json:"args"`
	Env             rawStrings `json:"env"`
	Dir             string     `json:"dir"`
	User            *User      `json:"user,omitempty"`
	NoNewPrivileges bool       `json:"noNewPrivileges,omitempty"`
}

func (s *Spec) command() command {
	return command{Args: s.Args, Env: s.Env, Dir: cmp.Or(s.Dir, "/"), User: s.User, NoNewPrivileges: s.NoNewPrivileges}
}

// rawStrings travel as bytes: JSON would replace whatever in a Secret's value is not UTF-8.
type rawStrings []string

func (r rawStrings) MarshalJSON() ([]byte, error) {
	raw := make([][]byte, len(r))
	for i, s := range r {
		raw[i] = []byte(s)
	}
	return json.Marshal(raw)
}

func (r *rawStrings) UnmarshalJSON(data []byte) error {
	var raw [][]byte
	err := json.Unmarshal(data, &raw)
	*r = make(rawStrings, len(raw))
	for i, b := range raw {
		(*r)[i] = string(b)
	}
	return err
}

// credential is nil when the caller's own identity will do.
func (c *command) credential() *syscall.Credential {
	user := c.User
	if user == nil {
		return nil
	}
	// Only root may set groups, even to those that it has.
	if uid := os.Geteuid(); uid != 0 && uint32(uid) == user.UID && uint32(os.Getegid()) == user.GID &&
		!slices.ContainsFunc(user.Groups, func(group uint32) bool { return group != user.GID }) {
		return nil
	}
	return &syscall.Credential{Uid: user.UID, Gid: user.GID, Groups: user.Groups}
}

func (c *command) check() error {
	if len(c.Args) == 0 || c.Args[0] == "" {
		return errors.New("no command specified")
	}
	for i, arg := range c.Args {
		if strings.ContainsRune(arg, 0) {
			return fmt.Errorf("argument %d contains a NUL byte", i)
		}
	}
	for _, variable := range c.Env {
		if strings.ContainsRune(variable, 0) {
			name, _, _ := strings.Cut(variable, "=")
			return fmt.Errorf("environment variable %q contains a NUL byte", name)
		}
	}
	if _, err := os.Stat(c.Dir + "/."); err != nil {
		return c.dirError(errors.Unwrap(err))
	}
	return nil
}

func (c *command) dirError(err error) error {
	return fmt.Errorf("working directory %q: %w", c.Dir, err)
}

// search calls execute with each file that the command may name, until one
// runs. Trying them leaves it to the kernel to say what the user may execute.
func (c *command) search(execute func(path string) error) error {
	name := c.Args[0]
	failure := func(err error) error {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		if err == nil {
			return nil
		}
		return fmt.Errorf("exec: %q: %w", name, err)
	}
	if strings.Contains(name, "/") {
		if filepath.IsAbs(name) {
			awaitFileSystem(name)
		} else {
			awaitFileSystem(filepath.Join(c.Dir, name))
		}
		return failure(execute(name))
	}
	result := errors.New("executable file not found in $PATH")
	for _, dir := range filepath.SplitList(c.searchPath()) {
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(c.Dir, dir)
		}
		path := filepath.Join(dir, name)
		if info, err := os.Stat(path); err != nil || info.IsDir() {
			continue
		}
		awaitFileSystem(path)
		if result = execute(path); !errors.Is(result, syscall.EACCES) {
			break
		}
	}
	return failure(result)
}

// awaitFileSystem returns once the server of a program's file, if it has one, answers.
// It is better to hang here than in the fork: until the child's execve is through, Go
// cannot stop the forking thread, and the next garbage collection halts the whole process.
func awaitFileSystem(path string) { _ = syscall.Statfs(path, new(syscall.Statfs_t)) }

func (c *command) searchPath() string {
	for _, variable := range c.Env {
		if path, ok := strings.CutPrefix(variable, "PATH="); ok {
			return path
		}
	}
	return defaultPath
}

// ExitCode follows the shell: 128 plus the signal's number for a killed process.
func ExitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
