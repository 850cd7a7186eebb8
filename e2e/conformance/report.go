package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
)

// The files in the report folder.
const (
	resultsFile = "results.json"
	suiteLog    = "suite.log"
	agentLog    = "vkubelet.log"
)

// result is part of an entry in ginkgo's JSON report.
type result struct {
	ContainerHierarchyTexts []string
	LeafNodeType            string
	LeafNodeText            string
	State                   string
	Failure                 struct{ Message string }
}

// summarise prints the failures and a count.
func summarise(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var suites []struct{ SpecReports []result }
	if err := json.Unmarshal(text, &suites); err != nil {
		return err
	}
	var passed int
	var failures []string
	for _, suite := range suites {
		for _, r := range suite.SpecReports {
			switch {
			case r.LeafNodeType != "It", r.State == "skipped", r.State == "pending":
			case r.State == "passed":
				passed++
			default:
				why, _, _ := strings.Cut(r.Failure.Message, "\n")
				failures = append(failures, fmt.Sprintf("FAILED %s %s\n    %.300s\n", strings.Join(r.ContainerHierarchyTexts, " "), r.LeafNodeText, why))
			}
		}
	}
	slices.Sort(failures)
	fmt.Printf("%s%d passed, %d failed\n", strings.Join(failures, ""), passed, len(failures))
	if passed+len(failures) == 0 {
		return errors.New("no test ran")
	}
	return nil
}
