"""Fixed captions of all kinds of pictures, as a yardstick that no data set moves."""

# Changing them takes a new `VERSION` of embed and of the audit.
_CAPTIONS = """
a child blowing out the candles on a cake | two old men playing cards in a cafe | a bride and her groom
a crowd at a night concert | a woman in a lab coat looking into a microscope | a baby asleep in a cot
portrait of a bearded man in a dark suit | a teacher writing on a blackboard | soldiers marching in a parade
a group of friends laughing around a campfire | a farmer driving a tractor | a girl playing the violin
a politician speaking at a podium | a doctor examining a patient | workers in helmets on a building site
a ballet dancer on stage | a runner crossing the finish line | a goalkeeper diving for the ball
a climber on a steep rock face | people swimming in an indoor pool | a boy jumping on a trampoline
a cyclist on a mountain road | a person skiing down a slope | a man fishing from a small boat
a puppy chewing a shoe | a cat curled up on a windowsill | a herd of cattle in a green pasture
an eagle in flight | a lion resting in dry grass | colourful fish over a coral reef
a butterfly on a leaf | a horse galloping along the shore | penguins on the ice
a snake coiled on a branch | a squirrel holding a nut | a spider in its web
a bouquet of lilies in a glass vase | an oak tree in autumn | mushrooms on the forest floor
a cactus in a clay pot | rows of vines on a hillside | a field of ripe wheat
snowy peaks above a lake | sand dunes at sunset | a waterfall in the jungle
waves breaking against a cliff | lightning over a dark plain | the night sky full of stars
a volcano erupting | a foggy path through the woods | a tropical beach with palm trees
a bowl of noodle soup | a cheeseburger with fries | a plate of sushi
fresh bread on a wooden board | a cup of coffee on a saucer | fruit and vegetables at a market stall
a slice of chocolate cake | a bottle of red wine and two glasses | meat cooking on a grill
a red sports car in a showroom | a freight train crossing a bridge | a passenger jet on the runway
a cargo ship loaded with containers | a motorcycle parked by a wall | a fire engine with flashing lights
a rocket lifting off | traffic on a busy city street | sailing boats in a bay
a gothic cathedral | skyscrapers lit up at night | a ruined castle on a hill
a small house with a front garden | a narrow alley in an old town | a lighthouse on a rocky point
a factory with smoking chimneys | an ancient temple with stone columns | wind turbines on a ridge
a modern kitchen with white cabinets | a hotel room with a double bed | shelves of books in a library
a tiled bathroom with a shower | an office with desks and computers | a living room with a sofa
an empty lecture hall | the aisle of a supermarket | a platform in an underground station
a pair of leather boots | a blue summer dress on a hanger | a gold ring with a diamond
a wristwatch on a white background | a smartphone with a cracked screen | a wooden dining chair
a set of spanners and screwdrivers | an electric guitar | a black backpack with side pockets
a teddy bear and toy blocks | lipstick and makeup brushes | a green circuit board
a pile of coins and banknotes | a vintage camera | a striped cotton shirt
an oil painting of a stormy sea | a pencil sketch of a face | a marble statue in a museum
an anime character with pink hair | a cartoon of a smiling robot | graffiti on a brick wall
a dragon in a fantasy landscape | an abstract pattern of triangles | a scene from a video game
a bar chart of yearly sales | a map of a country with its regions | a floor plan of an apartment
a company logo | the cover of a novel | a film poster
a page of handwritten notes | a screenshot of a web page | a diagram with boxes and arrows
an x-ray of a chest | cells under a microscope | a satellite view of a river delta
a road sign with an arrow | a flag waving on a pole | a christmas tree with presents
fireworks over a harbour | a close-up of rusty metal | a black and white photograph of a family
"""
REFERENCE_CAPTIONS = tuple(each.strip() for line in _CAPTIONS.split("\n") if line for each in line.split("|"))
