package container

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider/setting"
)

const handlersVariable = "VKUBELET_RUNTIME_HANDLERS"

// RuntimeHandler is what a RuntimeClass's handler stands for on this node.
type RuntimeHandler struct {
	Name string `json:"name"`
	// Program is an absolute path, or a name to look for on PATH. It has runc's command line.
	Program string `json:"program"`
	// Flags come before those of each call.
	Flags []string `json:"flags,omitempty"`
}

func (h RuntimeHandler) String() string {
	return h.Name + "=" + strings.Join(slices.Concat([]string{h.Program}, h.Flags), " ")
}

// RuntimeHandlers are written as name=program, joined by commas. Flags may follow a program.
type RuntimeHandlers []RuntimeHandler

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *RuntimeHandlers) UnmarshalText(text []byte) error {
	parsed, err := setting.ParseList(text, parseHandler)
	*l = nil
	for _, handler := range parsed {
		if earlier, repeated := l.find(handler.Name); !repeated {
			*l = append(*l, handler)
		} else if earlier.String() != handler.String() {
			return fmt.Errorf("%s has two programs", handler.Name)
		}
	}
	return err
}

func (l RuntimeHandlers) String() string {
	items := make([]string, len(l))
	for i, handler := range l {
		items[i] = handler.String()
	}
	return strings.Join(items, ",")
}

func (l RuntimeHandlers) find(name string) (RuntimeHandler, bool) {
	if i := slices.IndexFunc(l, func(h RuntimeHandler) bool { return h.Name == name }); i >= 0 {
		return l[i], true
	}
	return RuntimeHandler{}, false
}

func parseHandler(item string) (RuntimeHandler, error) {
	name, command, paired := strings.Cut(item, "=")
	name, command = strings.TrimSpace(name), strings.TrimSpace(command)
	if len(command) > 1 && strings.ContainsAny(command[:1], `"'`) && command[0] == command[len(command)-1] {
		command = command[1 : len(command)-1]
	}
	words := strings.Fields(command)
	switch {
	case !paired:
		return RuntimeHandler{}, errors.New("has no equals sign between a handler and its program")
	case name == "":
		return RuntimeHandler{}, errors.New("names no handler; VKUBELET_OCI_RUNTIME sets the default one")
	case strings.Contains(name, "/"):
		return RuntimeHandler{}, errors.New("must begin with the handler's name, before the program")
	case len(validation.IsDNS1123Label(name)) > 0:
		return RuntimeHandler{}, errors.New("cannot be a RuntimeClass's handler, whose name has only lower-case letters, digits and inner hyphens")
	case len(words) == 0:
		return RuntimeHandler{}, errors.New("names no program")
	}
	handler := RuntimeHandler{Name: name, Program: words[0], Flags: words[1:]}
	if err := checkHandlerProgram(handler.Program); err != nil {
		return RuntimeHandler{}, err
	}
	for _, flag := range handler.Flags {
		if err := checkHandlerFlag(flag); err != nil {
			return RuntimeHandler{}, err
		}
	}
	return handler, nil
}

func checkHandlerProgram(program string) error {
	switch {
	case strings.ContainsAny(program, "=;"):
		return errors.New("looks like several handlers, which need commas between them")
	case strings.ContainsAny(program[:1], `~$%"'`):
		return fmt.Errorf("is read by no shell, so spell the path out without the %c", program[0])
	case strings.HasPrefix(program, "io.containerd."), strings.HasPrefix(filepath.Base(program), "containerd-shim"):
		return errors.New("names a shim of containerd, which cannot work here: name a program that has runc's command line")
	case strings.Contains(program, "/") && !filepath.IsAbs(program):
		return errors.New("needs the program's whole path, from /")
	}
	return nil
}

func checkHandlerFlag(word string) error {
	name, _, hasValue := strings.Cut(strings.TrimLeft(word, "-"), "=")
	switch isFlag := strings.HasPrefix(word, "-"); {
	case !isFlag && hasValue:
		return errors.New("looks like several handlers, which need commas between them")
	case !isFlag:
		return fmt.Errorf("has the stray word %s: a path may have no spaces, and a flag is written --name=value", setting.Quote(word))
	case strings.ContainsAny(word, `"'`):
		return fmt.Errorf("is read by no shell, so write --%s without quotes", name)
	case slices.Contains([]string{"root", "log", "log-format", "systemd-cgroup", "cgroup-manager"}, name):
		return fmt.Errorf("sets --%s, which the agent decides", name)
	}
	return nil
}
