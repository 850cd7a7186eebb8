package launch

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vkubelet/vkubelet/provider/process/confine"
)

// nameUser gives the command's user and group their entries, in the caller's own mount
// namespace. ssh refuses to run without one, and looks for ~/.ssh in the home that it names.
func nameUser(plan *Plan) error {
	uid, gid := strconv.Itoa(os.Geteuid()), strconv.Itoa(os.Getegid())
	if plan.User != nil {
		uid, gid = fmt.Sprint(plan.User.UID), fmt.Sprint(plan.User.GID)
	}
	err := errors.Join(
		editDatabase("/etc/passwd", uid, func(name string) []string {
			return []string{cmp.Or(plan.Account.Name, name), "x", uid, gid, "", plan.Account.Home, "/bin/sh"}
		}),
		editDatabase("/etc/group", gid, func(name string) []string { return []string{name, "x", gid, ""} }),
	)
	if err != nil || plan.Policy != nil {
		return err
	}
	// The name service's cache would answer from the host's files. A confined process cannot reach it.
	if err := confine.Overlay("/var/run/nscd/socket", nil); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func editDatabase(path, id string, entry func(name string) []string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return confine.Overlay(path, []byte(withEntry(string(text), id, entry)))
}

// withEntry replaces the line whose third field is id, keeping its name, or adds one.
func withEntry(database, id string, entry func(name string) []string) string {
	lines := strings.FieldsFunc(database, func(r rune) bool { return r == '\n' })
	i := slices.IndexFunc(lines, func(line string) bool {
		fields := strings.Split(line, ":")
		return len(fields) > 2 && fields[2] == id
	})
	if i < 0 {
		i, lines = len(lines), append(lines, "pod"+id)
	}
	name, _, _ := strings.Cut(lines[i], ":")
	lines[i] = strings.Join(entry(name), ":")
	return strings.Join(lines, "\n") + "\n"
}
