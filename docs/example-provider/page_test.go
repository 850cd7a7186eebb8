package main

import (
	"os"
	"strings"
	"testing"
)

func TestPageShowsThisCode(t *testing.T) {
	page, err := os.ReadFile("../writing-a-provider.md")
	if err != nil {
		t.Fatal(err)
	}
	var lines int
	for _, name := range []string{"main.go", "main_test.go"} {
		code, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		if !strings.Contains(string(page), "```go\n"+string(code)+"```\n") {
			t.Errorf("writing-a-provider.md does not show %s as it is now", name)
		}
		lines += strings.Count(string(code), "\n")
	}
	if lines >= 100 {
		t.Errorf("the page promises under 100 lines, and there are %d", lines)
	}
}
