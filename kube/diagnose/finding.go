// Package diagnose asks the API server what `vkubelet doctor` wants to know. It
// only reads, and creates no object but reviews, which are not stored.
package diagnose

import "fmt"

// Level is how a check came out.
type Level string

// The levels. Only Fail makes a node unhealthy.
const (
	OK   Level = "ok"
	Warn Level = "warn"
	Fail Level = "FAIL"
	Skip Level = "skip"
)

// Finding is the outcome of one check.
type Finding struct {
	Level  Level
	Check  string
	Detail string
	// Advice holds commands and settings, one a line.
	Advice []string
}

// Check names something that is checked, and makes its findings.
type Check string

// The checks that a caller may have to skip or add to.
const (
	CheckServer      Check = "API server"
	CheckTLS         Check = "TLS"
	CheckCredentials Check = "credentials"
	CheckPermission  Check = "permission"
	CheckNode        Check = "Node"
	CheckServing     Check = "serving certificate"
	CheckReach       Check = "logs and exec"
)

// OK says that the check passed.
func (c Check) OK(format string, args ...any) Finding { return c.found(OK, format, args...) }

// Warn says that the node works, but something may not.
func (c Check) Warn(format string, args ...any) Finding { return c.found(Warn, format, args...) }

// Fail says that something does not work.
func (c Check) Fail(format string, args ...any) Finding { return c.found(Fail, format, args...) }

// Skip says why nothing was established.
func (c Check) Skip(format string, args ...any) Finding { return c.found(Skip, format, args...) }

func (c Check) found(level Level, format string, args ...any) Finding {
	return Finding{Level: level, Check: string(c), Detail: fmt.Sprintf(format, args...)}
}

// Fix adds what would put the finding right.
func (f Finding) Fix(format string, args ...any) Finding { return f.advise("fix: "+format, args...) }

// Run adds a command that would tell more.
func (f Finding) Run(format string, args ...any) Finding { return f.advise("run: "+format, args...) }

func (f Finding) advise(format string, args ...any) Finding {
	f.Advice = append(f.Advice[:len(f.Advice):len(f.Advice)], fmt.Sprintf(format, args...))
	return f
}
