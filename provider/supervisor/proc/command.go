package proc

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

// User is the numeric user and groups that a command runs as.
type User struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
	// Groups are all of the supplementary groups.
	Groups []uint32 `json:"groups,omitempty"`
}

// Chown lets the user reopen a pipe or terminal by name, such as /dev/stdout. It does nothing for a
// nil User. The descriptor works either way, so a failure is ignored.
func (u *User) Chown(file *os.File) {
	if u != nil {
		_ = file.Chown(int(u.UID), -1)
	}
}

// defaultPath is what container runtimes search when the environment has no PATH.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Umask is the umask that every command starts with.
const Umask = 0o022

// Command is what a process executes, and as whom. Args[0] is looked up in Env's PATH. An empty Dir
// means "/", and a nil User means the caller's own.
type Command struct {
	Args            RawStrings `json:"args"`
	Env             RawStrings `json:"env"`
	Dir             string     `json:"dir"`
	User            *User      `json:"user,omitempty"`
	NoNewPrivileges bool       `json:"noNewPrivileges,omitempty"`
}

// RawStrings are encoded as bytes, because JSON would replace whatever in a Secret's value is not UTF-8.
type RawStrings []string

// MarshalJSON encodes each string in base64.
func (r RawStrings) MarshalJSON() ([]byte, error) {
	raw := make([][]byte, len(r))
	for i, s := range r {
		raw[i] = []byte(s)
	}
	return json.Marshal(raw)
}

// UnmarshalJSON reverses MarshalJSON.
func (r *RawStrings) UnmarshalJSON(data []byte) error {
	var raw [][]byte
	err := json.Unmarshal(data, &raw)
	*r = make(RawStrings, len(raw))
	for i, b := range raw {
		(*r)[i] = string(b)
	}
	return err
}

// credential is nil when the caller's own identity will do.
func (c *Command) credential() *syscall.Credential {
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

// Check finds the faults for which exec would give an unclear error.
func (c *Command) Check() error {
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

func (c *Command) dir() string { return cmp.Or(c.Dir, "/") }

func (c *Command) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(c.dir(), path)
}

func (c *Command) dirError(err error) error {
	return fmt.Errorf("working directory %q: %w", c.Dir, err)
}

// Search calls execute with each file that the command may name, until one runs. Trying them lets
// the kernel decide what the user may execute.
func (c *Command) Search(execute func(path string) error) error {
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
		awaitFileSystem(c.absolute(name))
		return failure(execute(name))
	}
	result := errors.New("executable file not found in $PATH")
	for _, dir := range filepath.SplitList(c.searchPath()) {
		path := c.absolute(filepath.Join(dir, name))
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

// awaitFileSystem returns once the file system that holds a program responds. It is better to hang
// here than in the fork: until the child's execve completes, Go cannot stop the forking thread, and
// the next garbage collection halts the whole process.
func awaitFileSystem(path string) { _ = syscall.Statfs(path, new(syscall.Statfs_t)) }

func (c *Command) searchPath() string {
	for _, variable := range c.Env {
		if path, ok := strings.CutPrefix(variable, "PATH="); ok {
			return path
		}
	}
	return defaultPath
}

// Start runs the command as a child in a new session. It forks from a thread of its own, because
// the child inherits settings that belong to the thread.
func (c *Command) Start(stdio [3]*os.File, tty bool) (pid int, err error) {
	OnOwnThread(func() {
		if err = prepareThread(c.NoNewPrivileges); err != nil {
			return
		}
		setThreadUmask(Umask)
		attr := &syscall.ProcAttr{
			Dir:   c.dir(),
			Env:   c.Env,
			Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty, Credential: c.credential()},
		}
		err = c.Search(func(path string) (err error) {
			pid, err = syscall.ForkExec(path, c.Args, attr)
			return err
		})
	})
	return pid, err
}

// OnOwnThread calls f on a thread that is used for nothing afterwards, so f may change it for good.
func OnOwnThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The thread stays locked, so that it ends with this goroutine.
		runtime.LockOSThread()
		// The first thread cannot end, and stands for the whole process in /proc.
		if onFirstThread() {
			defer runtime.UnlockOSThread()
			OnOwnThread(f)
			return
		}
		f()
	}()
	<-done
}

// Become replaces the process with the command, or returns why it cannot. The calling goroutine
// must be locked to its thread.
func (c *Command) Become() error {
	if err := cmp.Or(ForbidDumps(), c.Check()); err != nil {
		return err
	}
	if err := BecomeSubreaper(); err != nil {
		return err
	}
	if err := prepareThread(c.NoNewPrivileges); err != nil {
		return err
	}
	syscall.Umask(Umask)
	if user := c.credential(); user != nil {
		if err := switchUser(user); err != nil {
			return fmt.Errorf("switch to user %d and group %d: %w", user.Uid, user.Gid, err)
		}
	}
	if err := syscall.Chdir(c.dir()); err != nil {
		return c.dirError(err)
	}
	return c.Search(func(path string) error { return syscall.Exec(path, c.Args, c.Env) })
}

func switchUser(user *syscall.Credential) error {
	groups := make([]int, len(user.Groups))
	for i, group := range user.Groups {
		groups[i] = int(group)
	}
	if err := syscall.Setgroups(groups); err != nil {
		return err
	}
	if err := syscall.Setgid(int(user.Gid)); err != nil {
		return err
	}
	return syscall.Setuid(int(user.Uid))
}

// Withhold replaces the reason why a program did not start with one that cannot quote a Secret. It
// returns its own results unchanged.
func Withhold(reason string) string { return provider.Withhold(causeOf(reason)).Error() }

// causeOf looks for one of exec's errors in a message, which is all that crun and runc report.
func causeOf(reason string) error {
	lower := strings.ToLower(reason)
	for _, cause := range []syscall.Errno{
		syscall.ENOENT, syscall.EACCES, syscall.EPERM, syscall.ENOEXEC, syscall.ENOTDIR, syscall.EISDIR,
		syscall.ENAMETOOLONG, syscall.E2BIG, syscall.ELOOP, syscall.ETXTBSY, syscall.ENOMEM, syscall.EAGAIN,
	} {
		if strings.Contains(lower, cause.Error()) {
			return cause
		}
	}
	if strings.Contains(lower, "not found") {
		return syscall.ENOENT
	}
	return errors.New(reason)
}
