# Completion of vkubelet for fish. The program itself works out the suggestions.

function __vkubelet_complete
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l partial (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex -- '^~/' "$HOME/" $words[1])
    set -e words[1]
    type --query $program; or return
    for line in ($program __complete $words "$partial" 2>/dev/null)
        if test "$line" = :files
            __fish_complete_path "$partial"
        else
            printf '%s\n' $line
        end
    end
end

complete --command vkubelet --no-files --arguments '(__vkubelet_complete)'
