package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// The files in the report folder.
const (
	resultsFile = "results.json"
	suiteLog    = "suite.log"
	agentLog    = "vkubelet.log"
	addOnsDump  = "add-ons"
)

// clearReport removes only what a run writes, since the folder is the user's choice.
func clearReport(dir string) error {
	errs := []error{os.MkdirAll(dir, 0o755)}
	for _, name := range []string{resultsFile, suiteLog, agentLog, addOnsDump, "kubelet.log", "containerd.log"} {
		errs = append(errs, os.RemoveAll(filepath.Join(dir, name)))
	}
	for _, h := range hostsIn(dir) {
		errs = append(errs, os.RemoveAll(h.dir))
	}
	return errors.Join(errs...)
}

// results is part of ginkgo's JSON report on a suite.
type results struct {
	// SpecialSuiteFailureReasons are those that no test is to blame for, such as a timeout.
	SpecialSuiteFailureReasons []string
	SpecReports                []result
}

type result struct {
	ContainerHierarchyTexts []string
	LeafNodeType            string
	LeafNodeText            string
	State                   string
	Failure                 struct{ Message string }
}

// name leaves out the tags at the end.
func (r result) name() string {
	full := strings.Join(r.ContainerHierarchyTexts, " ") + " " + r.LeafNodeText
	return regexp.MustCompile(`( \[[^]]*\])+$`).ReplaceAllString(full, "")
}

func (r result) passed() bool { return r.State == "passed" }

func (r result) failed() bool { return !r.passed() && r.State != "skipped" && r.State != "pending" }

func readResults(path string) (results, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return results{}, err
	}
	var suites []results
	if err := json.Unmarshal(text, &suites); err != nil {
		return results{}, err
	}
	if len(suites) != 1 {
		return results{}, fmt.Errorf("%s tells of %d suites", path, len(suites))
	}
	return suites[0], nil
}

func (s results) anyFailed() bool { return slices.ContainsFunc(s.SpecReports, result.failed) }

// judge prints the failures and a count. Of the tests that ran, exactly the known ones must have failed.
func (s results) judge(out io.Writer, known []knownFailure) error {
	var errs []error
	for _, reason := range s.SpecialSuiteFailureReasons {
		errs = append(errs, errors.New(reason))
	}
	for _, k := range known {
		if !slices.ContainsFunc(s.SpecReports, func(r result) bool { return r.name() == k.test }) {
			errs = append(errs, fmt.Errorf("a known failure names no test: %s", k.test))
		}
	}
	var passed int
	var failures []string
	for _, r := range s.SpecReports {
		name := r.name()
		i := slices.IndexFunc(known, func(k knownFailure) bool { return k.test == name })
		switch {
		case r.failed() && i >= 0:
			failures = append(failures, fmt.Sprintf("KNOWN %s\n    %s\n", name, known[i].why))
		case r.failed():
			why, _, _ := strings.Cut(r.Failure.Message, "\n")
			failures = append(failures, fmt.Sprintf("FAILED %s\n    %.300s\n", name, why))
			errs = append(errs, fmt.Errorf("failed: %s", name))
		case r.passed() && r.LeafNodeType == "It":
			passed++
			if i >= 0 {
				errs = append(errs, fmt.Errorf("passed, but is listed as a known failure: %s", name))
			}
		}
	}
	slices.Sort(failures)
	fmt.Fprintf(out, "%s%d passed, %d failed\n", strings.Join(failures, ""), passed, len(failures))
	if passed+len(failures) == 0 {
		errs = append(errs, errors.New("no test ran"))
	}
	return errors.Join(errs...)
}
