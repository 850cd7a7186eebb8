package keeper

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// FuzzRequest checks that what the keeper understands of a request survives being sent on.
func FuzzRequest(f *testing.F) {
	f.Add([]byte(`{"version":1,"op":"start","id":"a_b_0","task":{"command":{"args":["c2g="],"env":null,"user":{}}}}`), "A=\xff\x00\n")
	f.Add([]byte(`{"op":"remove","id":"../x","later":true}`), "")
	f.Fuzz(func(t *testing.T, line []byte, value string) {
		spec := Spec{Args: []string{value}, Env: []string{value, ""}}
		var sent Request
		check(t, json.Unmarshal(must(json.Marshal(Request{Task: spec.taskRequest()})), &sent))
		if got := sent.Task.Command; !slices.Equal(got.Args, spec.Args) || !slices.Equal(got.Env, spec.Env) {
			t.Errorf("%q arrived as %+v", value, got)
		}

		var first, second Request
		if json.Unmarshal(line, &first) != nil {
			return
		}
		encoded := must(json.Marshal(first))
		check(t, json.Unmarshal(encoded, &second))
		if again := must(json.Marshal(second)); !bytes.Equal(encoded, again) {
			t.Errorf("%s became %s", encoded, again)
		}
		dir := string(TaskStore{Dir: "/k"}.Task(first.ID))
		if ValidateID(first.ID) == nil && (filepath.Dir(dir) != "/k/tasks" || filepath.Base(dir) != first.ID) {
			t.Errorf("the ID %q leads to %s", first.ID, dir)
		}
	})
}

// FuzzExitRecord checks that a damaged record passes neither for an exit code nor for a task that never ran.
func FuzzExitRecord(f *testing.F) {
	whole := `{"format":1,"startedAt":"2026-01-02T15:04:05Z","finishedAt":"2026-01-02T15:04:06Z","exitCode":3}`
	for _, seed := range []string{whole, whole[:40], `{"format":2,"exitCode":0}`, `{"format":"1"}`, "null", "", "\x00\x00"} {
		f.Add([]byte(seed))
	}
	s := TaskStore{Dir: f.TempDir()}
	f.Fuzz(func(t *testing.T, content []byte) {
		check(t, os.RemoveAll(string(s.Task("a"))))
		check(t, os.MkdirAll(string(s.Task("a")), 0o700))
		check(t, os.WriteFile(s.Task("a").Path(ExitFile), content, 0o600))
		state, err := s.State("a")
		if err != nil {
			if !strings.Contains(err.Error(), ExitFile) {
				t.Errorf("the error names no file: %v", err)
			}
			return
		}
		if state.Damage != "" {
			if state.Phase != Exited || !state.Lost || state.ExitCode != LostCode {
				t.Errorf("%q was read as %+v", content, state)
			}
			return
		}
		var want struct{ Format, ExitCode int }
		check(t, json.Unmarshal(content, &want))
		if want.Format != recordFormat || state.Phase != Exited || state.ExitCode != want.ExitCode {
			t.Errorf("%q was read as %+v", content, state)
		}
	})
}

func FuzzRuntimeError(f *testing.F) {
	f.Add("not JSON\n{\"level\":\"error\",\"msg\":\"earlier\"}", "exec: \"x\": not found")
	path := filepath.Join(f.TempDir(), "log")
	f.Fuzz(func(t *testing.T, earlier, cause string) {
		cause = "(" + string([]rune(cause)) + ")"
		entry := must(json.Marshal(map[string]string{"level": "error", "msg": "runc create failed: unable to start container process: " + cause}))
		check(t, os.WriteFile(path, []byte(earlier+"\n"+string(entry)+"\n"+`{"level":"warning","msg":"later"}`), 0o600))
		if got := RuntimeError(path); got != cause {
			t.Errorf("got %q, want %q", got, cause)
		}
	})
}
