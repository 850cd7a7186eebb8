// Package local has the commands for an operator at the node: pods, logs, exec and images,
// and their completion. They ask the running agent over its socket, and need no API server.
//
// Their command lines are parsed by pflag, as kubectl's are, so flags may follow a pod's name.
package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const exitFailure, exitUsage = 1, 2

// Session is one run of a command.
type Session struct {
	// Program is the name in help and messages.
	Program        string
	Stdin          *os.File
	Stdout, Stderr io.Writer
	// StateDir is only called by a command that needs the agent.
	StateDir func() (string, error)
}

// Command is a local command.
type Command struct {
	Name, Summary string
	// usage follows the command's name in its help.
	usage, details string
	// takesPod says that the first argument is a pod's name.
	takesPod bool
	// define declares the flags, and returns the action that holds their values.
	define      func(*pflag.FlagSet) action
	subcommands []Command
}

// action is a command whose flags have been parsed.
type action interface {
	run(ctx context.Context, s *Session, args []string) error
	// suggest returns the values of the flag or, if that is empty, of the argument after args.
	suggest(ctx context.Context, s *Session, flag string, args []string) []string
}

// Commands returns the local commands, in the order of the help.
func Commands() []Command {
	return []Command{podsCommand(), logsCommand(), execCommand(), imagesCommand(), completionCommand()}
}

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitCode ends a command that has already said what went wrong.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }

// Run takes the arguments after the command's name, and returns the exit code.
func (c Command) Run(ctx context.Context, s *Session, args []string) int {
	c, args = c.resolve(args)
	flags, action := c.newFlags()
	err := flags.Parse(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		_, err = io.WriteString(s.Stdout, c.Help(s.Program))
	case err != nil:
		err = usageError{err}
	default:
		err = action.run(ctx, s, flags.Args())
	}
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	}
	s.complain(err)
	if _, ok := errors.AsType[usageError](err); ok {
		fmt.Fprintf(s.Stderr, "Run '%s %s --help' for its usage.\n", s.Program, c.Name)
		return exitUsage
	}
	return exitFailure
}

// resolve returns the subcommand that args start with, under its full name, or else c.
func (c Command) resolve(args []string) (Command, []string) {
	for _, sub := range c.subcommands {
		if len(args) > 0 && args[0] == sub.Name {
			sub.Name = c.Name + " " + sub.Name
			return sub, args[1:]
		}
	}
	return c, args
}

func (c Command) newFlags() (*pflag.FlagSet, action) {
	flags := pflag.NewFlagSet(c.Name, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	return flags, c.define(flags)
}

// Help describes the command and its flags.
func (c Command) Help(program string) string {
	var help strings.Builder
	fmt.Fprintf(&help, "%s %s: %s\n\nUsage:\n  %s %s %s\n", program, c.Name, c.Summary, program, c.Name, c.usage)
	for _, sub := range c.subcommands {
		fmt.Fprintf(&help, "  %s %s %s %s\n", program, c.Name, sub.Name, sub.usage)
	}
	fmt.Fprintf(&help, "\n%s\n", c.details)
	if flags, _ := c.newFlags(); flags.HasFlags() {
		fmt.Fprintf(&help, "\nFlags:\n%s", flags.FlagUsages())
	}
	return help.String()
}

func (s *Session) complain(err error) {
	fmt.Fprintf(s.Stderr, "%s: %v\n", s.Program, err)
}

// tryEach goes on after a failure, which it reports at once.
func (s *Session) tryEach(names []string, try func(name string) error) (outcome error) {
	for _, name := range names {
		err := try(name)
		if _, ends := errors.AsType[exitCode](err); ends {
			return err
		}
		if err != nil {
			s.complain(err)
			outcome = exitCode(exitFailure)
		}
	}
	return outcome
}

// without returns the names that are not among those given already.
func without(names, given []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return slices.Contains(given, name) })
}
