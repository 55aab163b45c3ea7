# General prompts, written for this package by a language model.

# What `eval` measures drift on. None has a pattern or a topic of `replay`.
drift:
  - What is the capital of Portugal?
  - Why does ice float?
  - Who wrote "Pride and Prejudice"?
  - How many days are in a leap year?
  - Which planet is closest to the sun?
  - What language do most people in Brazil speak?
  - When did the Second World War end?
  - What do the kidneys do?
  - What is 15 plus 27?
  - A pen costs 3 dollars. How much do four pens cost?
  - Which is larger, 0.9 or 0.15?
  - "Continue the sequence: 2, 4, 8, 16"
  - All cats are animals, and Tom is a cat. What follows?
  - If today is Friday, what day is it in three days?
  - Write a Python function that reverses a string.
  - What does `git commit` do?
  - Show a SQL query that counts the rows of a table.
  - My script says "index out of range". What does that mean?
  - "Translate into French: The shop opens at nine."
  - How do you say "thank you" in German?
  - "Correct the grammar: She don't like going there no more."
  - "Make this more polite: Send me the file now."
  - "Put this in the past tense: We walk home and eat dinner."
  - What is the opposite of "generous"?
  - What does the saying "better late than never" mean?
  - "Shorten this: The meeting, which had been planned for Monday, has now been moved to Wednesday, since several people are away."
  - 'Is this review positive or negative? "The room was dirty and nobody helped us."'
  - "Which names are in this sentence? Maria met Ahmed in Lisbon."
  - Compose a haiku on autumn rain.
  - Tell me a joke.
  - Begin a story in which a lighthouse keeper finds a letter.
  - Invent a name for a bakery.
  - Draft a two-line email that asks for a day off.
  - Wish my grandmother a happy ninetieth birthday.
  - I have a job interview tomorrow and I am nervous.
  - How do I get a wine stain out of a shirt?
  - I have eggs, rice and an onion. What can I make?
  - Should I rent a flat or buy one?
  - What should I pack for a weekend in the snow?
  - My neighbour's dog barks all night. What can I do?
  - Hello! How are you?
  - What can you help me with?
  - Thanks, that was useful.
  - Pretend you are a pirate and greet your crew.
  - "Answer yes or no: is a whale a fish?"
  - List the primary colours, separated by commas.
  - What is the difference between a virus and a bacterium?
  - Is it ever right to tell a lie?

# What `replay` asks: every pattern with every topic.
replay:
  patterns:
    - Describe {} in one sentence.
    - Give one interesting fact about {}.
    - Explain {} to a child, briefly.
    - What should a beginner know about {}? Keep it short.
    - Write two lines of verse about {}.
    - Name three words that go with {}.
    - Ask me a quiz question about {}.
    - What is a common mistake about {}?
    - Suggest a title for an article on {}.
    - Why do people care about {}? Answer briefly.
    - I want to learn about {}. Where do I start?
    - Write a text message to a friend about {}.
    - Use "{}" in a sentence.
    - Give one advantage and one drawback of {}.
    - Write a slogan about {}.
    - "Rewrite this formally: I'm kinda into {} these days."
    - "Say this in Spanish: I read a book about {}."
    - Can you define {}?
    - I spent all day thinking about {}.
    - Tell a very short story that involves {}.
    - Make up an easy sum that involves {}, and solve it.
    - Write one line of code that prints a message about {}.
    - How has our view of {} changed over time? Be brief.
    - Do you have an opinion on {}?
  topics: [
    volcanoes, chess, gardening, the Roman Empire, electricity, jazz, recycling, bicycles, honeybees, photography,
    sleep, democracy, the internet, coffee, earthquakes, running, libraries, inflation, dinosaurs, painting,
    rainforests, trains, fractions, friendship, passwords, the moon, vaccines, football, rivers, robots,
    tea, deserts, theatre, gravity, farming, maps, swimming, spreadsheets, ancient Egypt, bridges,
    meditation, solar power, cinema, camping, geometry, birds, newspapers, teamwork, coral reefs, pianos,
    museums, evolution, knitting, airports, probability, vegetables, magnets, board games, clocks, algorithms,
  ]
